"""Tries `compress` on a tiny model of every family, and checks or writes the table of families.

`blockwise` checks instead that each causal language model runs right one block at a time.
"""

import argparse
import importlib
import logging
import os
import shutil
import sys
import warnings
from collections import Counter
from pathlib import Path
from unittest import mock

from tests.families import tables

_SWEEPS = {"transformers": "tests.families.sweep", "vllm": "tests.families.vllm_sweep"}


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.families", description=__doc__)
    parser.add_argument("runtime", choices=[*_SWEEPS, "blockwise"])
    parser.add_argument("types", nargs="*", help="model types to run anew, among the last results")
    parser.add_argument(
        "--learn", action="store_true", help="write the table, instead of checking it"
    )
    parser.add_argument("--resume", action="store_true", help="keep the results of the last run")
    arguments = parser.parse_intermixed_args()
    is_blockwise = arguments.runtime == "blockwise"
    if is_blockwise and arguments.learn:
        parser.error("blockwise has no table to learn")
    packages = ["torch"] if is_blockwise else [arguments.runtime, "compressed-tensors"]
    versions = tables.versions(packages[0], "transformers", *packages[1:])
    folder = Path(".cache", "families", "-".join([arguments.runtime, *versions.values()]))
    if not (arguments.resume or arguments.types):
        shutil.rmtree(folder, ignore_errors=True)
    for model_type in arguments.types:
        (folder / f"{model_type}.json").unlink(missing_ok=True)

    _keep_libraries_quiet()
    if is_blockwise:
        faults = importlib.import_module("tests.families.blockwise").run(folder)
    else:
        faults = _sweep(arguments, folder)
    print(*faults, ", ".join(f"{name} {version}" for name, version in versions.items()), sep="\n")
    return bool(faults)


def _sweep(arguments, folder):
    """Returns a line for each fault."""
    if arguments.runtime == "vllm":
        _prepare_for_vllm()
    results, facts = importlib.import_module(_SWEEPS[arguments.runtime]).run(folder)
    if arguments.learn:
        tables.write_table(arguments.runtime, facts)
    faults = [
        f"{name}: the table is out of date" for name in tables.outdated(arguments.runtime, facts)
    ]
    return faults + _report(results)


def _keep_libraries_quiet():
    """Off the network, silent, and on one thread, which also makes it safe to fork."""
    flags = ("HF_HUB_OFFLINE", "HF_DEACTIVATE_ASYNC_LOAD", "HF_HUB_DISABLE_PROGRESS_BARS")
    flags += ("TQDM_DISABLE", "OMP_NUM_THREADS", "NUMBA_NUM_THREADS")
    os.environ.update(dict.fromkeys(flags, "1"))
    logging.disable(logging.CRITICAL)
    warnings.simplefilter("ignore")


def _prepare_for_vllm():
    """On the CPU, with no usage statistics, and with its one rank on the loopback interface."""
    import torch

    os.environ.update(VLLM_TARGET_DEVICE="cpu", VLLM_NO_USAGE_STATS="1", DO_NOT_TRACK="1")
    os.environ.update(VLLM_HOST_IP="127.0.0.1", GLOO_SOCKET_IFNAME="lo")
    # It only constrains sampling, and would bring GPU libraries.
    sys.modules["xgrammar"] = mock.MagicMock()
    if not torch.version.cuda:
        # Beside such a torch, torchvision's library does not load, and its import misses these.
        for name in ("nms", "qnms"):
            torch.library.define(f"torchvision::{name}", "(Tensor a, Tensor b, float c) -> Tensor")


def _report(results):
    """Prints the counts, and returns a line for each case that is wrong."""
    examined = {
        name: result["outcomes"] for name, result in results.items() if "outcomes" in result
    }
    for name in sorted(results.keys() - examined.keys()):
        print(f"{name} is not examined: {results[name]['error']}")
    cases = [
        (name, case, *outcome) for name in examined for case, outcome in examined[name].items()
    ]
    print(f"\n{len(examined)} of {len(results)} model types, {len(cases):,} cases")
    counts = Counter(
        f"right in {how}" if verdict == "right" else verdict for *_, verdict, how in cases
    )
    for verdict, count in counts.most_common():
        print(f"{count:8,} {verdict}")
    defaults = Counter(outcomes["int4"][0] for outcomes in examined.values())
    print("With the default options:", ", ".join(f"{n} {v}" for v, n in defaults.most_common()))
    return [f"{name}, {case}: {why}" for name, case, verdict, why in cases if verdict == "wrong"]


if __name__ == "__main__":
    sys.exit(main())
