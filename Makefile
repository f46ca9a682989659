# Each target works on a fresh clone with Python 3.11 or later, and installs what it needs in .venv.
PYTHON ?= python3
VENV ?= .venv
RUN := $(VENV)/bin/python
PYTEST := $(RUN) -m pytest -q -n auto --dist worksteal

.PHONY: demo test test-cuda lint bench bench-cuda check-gpu peers

demo: $(VENV)/.has-core
	$(RUN) -m nbquant report

test: $(VENV)/.has-test
	$(PYTEST) $(ARGS)

# The compiled kernels run in an interpreter, and then on a GPU if there is one.
test-cuda: $(VENV)/.has-test-cuda
	$(PYTEST) --device=ptx $(ARGS)
	if nvidia-smi -L >/dev/null 2>&1; then $(RUN) -m pytest -q --device=cuda $(ARGS); fi

lint: $(VENV)/.has-lint
	$(RUN) -m ruff check .
	$(RUN) -m ruff format --check .
	$(RUN) -m mypy

bench: peers
	$(RUN) -m benchmarks $(ARGS)

bench-cuda: $(VENV)/.has-cuda13 $(VENV)/.has-torch
	$(RUN) -m benchmarks.cuda $(ARGS)

# The hardware tests, the sanitizer and the GPU's benchmarks. ARGS=--list names the parts.
check-gpu: $(VENV)/.has-test-cuda $(VENV)/.has-torch
	@$(RUN) -m benchmarks.cuda.check $(ARGS)

# Without the peers, the tests that compare with them are skipped.
peers: $(VENV)/.has-peers

$(RUN):
	$(PYTHON) -m venv $(VENV)

$(VENV)/.has-core: pyproject.toml | $(RUN)
	$(RUN) -m pip install -q -e .
	touch $@

$(VENV)/.has-%: pyproject.toml | $(RUN)
	$(RUN) -m pip install -q -e '.[$*]'
	touch $@
