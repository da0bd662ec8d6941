PYTHON ?= python3
MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
VENV ?= .venv
CLIENTS ?= build/clients
NATIVE_TESTS ?= tests/backends tests/engine tests/adapters/test_options.py \
	tests/checkpoint/test_quantised.py tests/checkpoint/test_fuzz.py tests/test_composition.py

BIN := $(VENV)/bin
CMAKE ?= $(BIN)/cmake
NATIVE := $(shell find csrc -type f)
BUILD_INPUTS := pyproject.toml CMakeLists.txt $(NATIVE)

MAKEFLAGS += --no-print-directory
unexport PYTHONDONTWRITEBYTECODE
PYTEST := $(BIN)/pytest -q --numprocesses auto --maxprocesses 4 --dist loadfile --no-loadscope-reorder

.PHONY: serve test test-quick test-all test-slow test-install test-arm test-clients test-ray test-sanitizers
.PHONY: soak lint format bench gpu-check

serve: $(VENV)/.installed
	$(BIN)/playhead serve $(MODEL) $(FLAGS)

test: $(VENV)/.installed-dev
	@$(MAKE) --jobs 2 lint test-quick

test-quick: $(VENV)/.installed-dev
	$(PYTEST) -m 'not slow'

# All that CI runs besides `make test`. It skips only what this machine cannot run.
test-all: test-install test-slow
	@if unshare --map-root-user --net true 2>/dev/null; then $(MAKE) test-ray; \
	else echo "skipping test-ray: this machine cannot make a network namespace" >&2; fi
	@if command -v qemu-aarch64 >/dev/null && command -v aarch64-linux-gnu-g++ >/dev/null; \
	then $(MAKE) test-arm; \
	else echo "skipping test-arm: it needs qemu-user and g++-aarch64-linux-gnu" >&2; fi

test-slow: $(VENV)/.installed-dev
	$(PYTEST) -m slow

# Resolves against PyPI, whose PyTorch pins a Triton. A build for the CPU alone would hide a clash.
test-install: $(VENV)/.installed-dev
	$(BIN)/uv pip compile --quiet --extra dev pyproject.toml >/dev/null
	$(BIN)/uv pip compile --quiet --extra cuda --extra speech --extra vision --extra ray pyproject.toml >/dev/null

# Needs Debian's g++-aarch64-linux-gnu and qemu-user. The A53 has no dot-product instructions.
test-arm: $(VENV)/.installed-dev
	$(CMAKE) -B build/host --log-level=WARNING -DCMAKE_BUILD_TYPE=Release
	$(CMAKE) -B build/arm --log-level=WARNING -DCMAKE_SYSTEM_NAME=Linux \
		-DCMAKE_SYSTEM_PROCESSOR=aarch64 -DCMAKE_CXX_COMPILER=aarch64-linux-gnu-g++ \
		-DCMAKE_EXE_LINKER_FLAGS=-static -DOPTIMISE=-O1
	$(CMAKE) --build build/host --parallel $(shell nproc) -- -s
	$(CMAKE) --build build/arm --parallel $(shell nproc) -- -s
	build/host/check_kernels write build/observed
	qemu-aarch64 -cpu cortex-a53 build/arm/check_kernels read build/observed
	qemu-aarch64 -cpu max build/arm/check_kernels read build/observed

# lm-eval, guidellm, sglang-router and TRL, in a venv of their own.
test-clients: $(VENV)/.installed-dev $(CLIENTS)/.installed
	$(BIN)/pytest -q tests/clients --clients $(CLIENTS)

# Ray runs only in a network namespace that has nothing but loopback.
test-ray: $(VENV)/.installed-ray
	unshare --map-root-user --net $(BIN)/python -m tests.support.loopback \
		$(BIN)/pytest -q tests/on_ray --on-ray $(FLAGS)

test-sanitizers: sanitize-address sanitize-thread

sanitize-address: CHECKS := address,undefined
sanitize-address: RUNTIME := libasan.so
sanitize-thread: CHECKS := thread
sanitize-thread: RUNTIME := libtsan.so
# Needs GCC. Python never frees all of its memory, and TSan needs addresses that are not random.
sanitize-%: $(VENV)/.installed-dev
	$(CMAKE) -B build/$* --log-level=WARNING -DSANITIZE=$(CHECKS) \
		-DPython_EXECUTABLE=$(abspath $(BIN))/python -Dnanobind_DIR=$$($(BIN)/python -m nanobind --cmake_dir)
	$(CMAKE) --build build/$* --parallel $(shell nproc) -- -s
	setarch -R build/$*/check_kernels write build/$*/observed
	setarch -R env LD_PRELOAD="$$(c++ -print-file-name=$(RUNTIME)) $$(c++ -print-file-name=libstdc++.so)" \
		ASAN_OPTIONS=detect_leaks=0 TSAN_OPTIONS="halt_on_error=1 ignore_noninstrumented_modules=1" \
		OMP_NUM_THREADS=1 $(BIN)/python -m pytest -q --capture=sys --native build/$*/_native*.so \
		-k 'not triton and not torch and not smollm2' $(NATIVE_TESTS)

soak: $(VENV)/.installed-dev
	$(BIN)/python benchmarks/soak.py $(FLAGS)

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/clang-format --dry-run --Werror $(NATIVE) tests/native/*.cpp
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

format: $(VENV)/.installed-dev
	$(BIN)/ruff check --fix-only
	$(BIN)/ruff format
	$(BIN)/clang-format -i $(NATIVE) tests/native/*.cpp

bench: $(VENV)/.installed
	$(BIN)/python benchmarks/ceilings.py

# Installs nothing: it takes the venv's Python if that has Transformers, and else the system's.
gpu-check:
	python=$(BIN)/python; $$python -c 'import transformers' 2>/dev/null || python=$(PYTHON); \
	HF_HUB_OFFLINE=1 PYTHONPATH=src:$$PYTHONPATH $$python benchmarks/gpu_check.py $(FLAGS)

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: $(BUILD_INPUTS) | $(BIN)/python
	$(BIN)/pip install --quiet --editable .
	touch $@

# The tests import a small part of these packages, which is compiled as they do.
$(VENV)/.installed-dev: $(BUILD_INPUTS) | $(BIN)/python
	$(BIN)/pip install --quiet --no-compile --editable '.[dev]'
	touch $@ $(VENV)/.installed

$(CLIENTS)/.installed: tests/clients/requirements.txt
	$(PYTHON) -m venv $(CLIENTS)
	$(CLIENTS)/bin/pip install --quiet --requirement $<
	touch $@

$(VENV)/.installed-ray: $(VENV)/.installed-dev
	$(BIN)/pip install --quiet --no-compile --requirement tests/on_ray/requirements.txt
	touch $@
