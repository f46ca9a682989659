"""Only running a model needs the calibration extra."""

import subprocess
import sys


def test_evaluate_names_the_extra(model, tmp_path, child_environment):
    (text := tmp_path / "text.txt").write_text("Some words.")
    script = (
        "import sys, nbquant.checkpoint, nbquant._cli\n"
        "assert not {'torch', 'transformers', 'matplotlib'} & {*sys.modules}\n"
        "sys.modules['torch'] = None\n"
        "sys.exit(nbquant._cli.main())"
    )
    command = [sys.executable, "-c", script, "evaluate", model, model, "--text", text]
    done = subprocess.run(command, capture_output=True, text=True, env=child_environment)
    assert (done.returncode, done.stdout) == (1, "")
    assert done.stderr == (
        "nbquant: error: running a model needs the calibration extra: "
        "pip install 'nbquant[calibration]'\n"
    )
