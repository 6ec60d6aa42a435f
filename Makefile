# Every target does its own set-up, in .venv.

PYTHON ?= python3
VENV := .venv
BIN := $(CURDIR)/$(VENV)/bin
BUILD := build/dev
VLLM := build/vllm
JOBS ?= $(shell nproc)
export PATH := $(BIN):$(PATH)

CXX_FILES = $(shell find engine backends bindings benchmarks examples tests -name '*.h' -o -name '*.cc' -o -name '*.cu')
SETTINGS = -Cbuild-dir=$(BUILD) -Ccmake.define.CMAKE_EXPORT_COMPILE_COMMANDS=ON \
	$(if $(shell command -v ccache),-Ccmake.define.CMAKE_CXX_COMPILER_LAUNCHER=ccache)
STRICT = -Ccmake.define.CROSSDOCK_TESTS=ON -Ccmake.define.CMAKE_COMPILE_WARNING_AS_ERROR=ON

.PHONY: demo test test-cxx build lint tidy test-engine test-python test-rdma test-install test-vllm soak format clean
.PHONY: bench bench-rdma bench-ep bench-kv bench-scale bench-distributed bench-deep-ep

demo: $(VENV)/.demo
	$(BIN)/pip install --quiet --no-build-isolation --no-deps --editable . $(SETTINGS)
	$(BIN)/crossdock demo

# Set-up and the virtual machine each leave a core idle, so other work runs beside them.
test:
	@$(MAKE) --no-print-directory -j3 lint build build-sanitized
	@$(MAKE) --no-print-directory -j3 --assume-old=build test-rdma test-cxx tidy
	@$(MAKE) --no-print-directory --assume-old=build test-python

test-cxx: build
	@$(MAKE) --no-print-directory -j1 --assume-old=build test-engine test-sanitizers fuzz

build: $(VENV)/.dev
	$(BIN)/pip install --quiet --no-build-isolation --no-deps --editable . $(SETTINGS) $(STRICT)

lint: $(VENV)/.dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	@$(BIN)/clang-format --dry-run --Werror $(CXX_FILES)

# The compiler's own warnings are the build's to judge: clang finds fault with libstdc++.
tidy: build
	nice -n 19 $(BIN)/run-clang-tidy.py -quiet -j $(JOBS) -p $(BUILD) -extra-arg=-Wno-error '\.(cc|cxx)$$'

test-engine: build
	$(BUILD)/engine_tests --gtest_brief=1

test-python: build
	$(BIN)/pytest --quiet -m 'not rdma' --numprocesses 2 --dist loadfile

# One test pins 8 GiB. Under emulation, each plugin that pytest loads costs seconds.
test-rdma: build
ifneq ($(CI)$(shell command -v apt-get >/dev/null && command -v qemu-system-x86_64),)
	SOFTROCE_MEMORY=10G SOFTROCE_TIMEOUT=900 PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 tests/vm/softroce-vm \
		$(BIN)/pytest --quiet -p pytest_timeout -m rdma tests/conformance tests/api/test_commands.py $(ARGS)
else
	@echo "Skipping the rdma tests: they need QEMU, on Debian. .ci/run lists the packages."
endif

# `test` runs only the part that reuses the objects of `build`. The rest compiles from scratch, and installs torch.
test-install: build
	$(BIN)/pytest tests/install -o python_files='test_*.py slow_*.py' $(ARGS)

# Not part of `test`: its venv takes 3.5 GB. Without cached bytecode, vLLM takes minutes to start.
test-vllm: build $(VLLM)/.ready
	env -u PYTHONDONTWRITEBYTECODE $(BIN)/python tests/vllm/disaggregate.py $(CURDIR)/$(VLLM)/bin/python

# Ten minutes with a new seed, or ARGS='--seconds 60 --seed 7'. `test` runs a short one.
soak: build
	PYTHONPATH=tests $(BIN)/python -m soak $(ARGS)

bench: build $(VENV)/.peers
	$(BIN)/python -m benchmarks $(ARGS)

bench-rdma: build
	$(BUILD)/engine_cost
	tests/vm/softroce-vm $(BIN)/python -m benchmarks.rdma

bench-ep: build
	$(BIN)/python -m benchmarks.experts $(ARGS)

bench-kv: build
	$(BIN)/python -m benchmarks.handoff $(ARGS)

bench-scale: build
	$(BIN)/python -m benchmarks.scale $(ARGS)

bench-distributed: build
	$(BIN)/python -m benchmarks.distributed $(ARGS)

bench-deep-ep: build
	$(BIN)/python -m benchmarks.deep_ep

format: $(VENV)/.dev
	$(BIN)/ruff check --fix --quiet --exit-zero
	$(BIN)/ruff format --quiet
	@$(BIN)/clang-format -i $(CXX_FILES)

clean:
	rm -rf build $(VENV)

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.demo: requirements/demo.txt | $(BIN)/pip
	$(BIN)/pip install --quiet --requirement $<
	touch $@

$(VENV)/.dev: requirements/dev.txt requirements/nixl.txt $(VENV)/.demo
	$(BIN)/pip install --quiet --requirement $<
	$(BIN)/pip install --quiet --no-deps --requirement requirements/nixl.txt
	touch $@

$(VENV)/.peers: requirements/peers.txt $(VENV)/.demo
	$(BIN)/pip install --quiet --no-deps --requirement $<
	touch $@

$(VLLM)/.ready: tests/vllm/install.py
	$(PYTHON) -m venv $(VLLM)
	$(VLLM)/bin/python $<
	touch $@

include tests/checks.mk
