# Each target works on a fresh clone with Python 3.11 or later, and installs what it needs in .venv.
PYTHON ?= python3
VENV ?= .venv
RUN := $(VENV)/bin/python
PYTEST := $(RUN) -m pytest -q -n auto --dist worksteal

.PHONY: demo test test-x86 test-arm test-cuda test-families test-vllm lint bench bench-products bench-torch bench-feedback bench-models bench-cuda check-gpu peers

demo: $(VENV)/.has-core
	$(RUN) -m nbquant report

test: $(VENV)/.has-test
	$(PYTEST) $(ARGS)

# The table of kernel families, for other CPUs. What this one cannot run is only compiled.
AVX2 := +avx,+avx2,+bmi,+bmi2,+f16c,+fma
AVX512 := $(AVX2),+avx512f,+avx512bw,+avx512cd,+avx512dq,+avx512vl
AVX_VNNI := $(AVX2),+avxvnni
AVX512_VNNI := $(AVX512),+avx512vnni,+avx512bf16
table_for = NUMBA_CPU_NAME=$1 NUMBA_CPU_FEATURES=$2 $(PYTEST) tests/targets $(ARGS)

test-x86: $(VENV)/.has-test
	$(call table_for,generic,)
	$(call table_for,haswell,$(AVX2))
	$(call table_for,x86-64-v3,$(AVX_VNNI))
	$(call table_for,skylake-avx512,$(AVX512))
	$(call table_for,x86-64-v4,$(AVX512_VNNI))

test-arm: $(VENV)-arm/python
	$< -m pytest -q -n auto --dist worksteal tests/targets $(ARGS)

# The compiled kernels run in an interpreter, and then on a GPU if there is one.
test-cuda: $(VENV)/.has-test-cuda
	$(PYTEST) --device=ptx $(ARGS)
	if nvidia-smi -L >/dev/null 2>&1; then $(RUN) -m pytest -q --device=cuda $(ARGS); fi

# Tiny models of every family, compressed and loaded. ARGS=--learn writes the table of families.
test-families: $(VENV)/.has-peers
	$(RUN) -m tests.families transformers $(ARGS)
	$(RUN) -m tests.families blockwise $(filter-out --learn,$(ARGS))

test-vllm: $(VENV)-vllm/.has-vllm
	$(VENV)-vllm/bin/python -m tests.families vllm $(ARGS)

lint: $(VENV)/.has-lint
	$(RUN) -m ruff check .
	$(RUN) -m ruff format --check .
	$(RUN) -m mypy
	$(VENV)/bin/lint-imports --no-cache

bench: peers
	$(RUN) -m benchmarks $(ARGS)

bench-products: peers
	$(RUN) -m benchmarks.products $(ARGS)

bench-torch: peers
	$(RUN) -m benchmarks.torch_models $(ARGS)

bench-feedback: peers $(VENV)-llmcompressor/.has-llmcompressor
	$(RUN) -m benchmarks.feedback $(ARGS)

bench-cuda: $(VENV)/.has-cuda13 $(VENV)/.has-torch
	$(RUN) -m benchmarks.cuda $(ARGS)

# The hardware tests, the sanitizer and the GPU's benchmarks. ARGS=--list names the parts.
check-gpu: $(VENV)/.has-test-cuda $(VENV)/.has-torch
	@$(RUN) -m benchmarks.cuda.check $(ARGS)

# Without the peers, the tests that compare with them are skipped.
peers: $(VENV)/.has-peers $(VENV)-llama/.has-ggml

# Benchmarks and tests skip the cases that need llama.cpp, so a failure here stops nothing.
LLAMA := llama.cpp=9222=cpu*
$(VENV)-llama/.has-ggml:
	@if ! command -v micromamba >/dev/null; then echo "ggml is skipped: it needs micromamba"; \
	elif micromamba create -q -y -p "$(abspath $(@D))" --override-channels -c conda-forge '$(LLAMA)'; \
	then touch $@; else echo "ggml is skipped: $(LLAMA) could not be installed"; fi

$(RUN):
	$(PYTHON) -m venv $(VENV)

$(VENV)-arm/python: pyproject.toml tests/targets/install-arm | $(RUN)
	tests/targets/install-arm $(@D) $(RUN)

$(VENV)-vllm/.has-vllm: pyproject.toml tests/families/vllm-requirements.txt
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install -q -e . -r tests/families/vllm-requirements.txt
	$(@D)/bin/python -m pip install -q --no-deps vllm==0.35.0
	touch $@

bench-models: peers $(VENV)-llmcompressor/.has-llmcompressor
	$(RUN) -m benchmarks.calibration compare $(ARGS)

# Its pins conflict with those of the other peers. Only benchmarks use it.
$(VENV)-llmcompressor/.has-llmcompressor:
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install -q llmcompressor==0.15.0
	touch $@

$(VENV)/.has-core: pyproject.toml | $(RUN)
	$(RUN) -m pip install -q -e .
	touch $@

$(VENV)/.has-%: pyproject.toml | $(RUN)
	$(RUN) -m pip install -q -e '.[$*]'
	touch $@
