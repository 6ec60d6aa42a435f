# Every target does its own set-up: system packages by apt, and the rest in .venv.

PYTHON ?= python3
VENV := .venv
BIN := $(CURDIR)/$(VENV)/bin
BUILD := build/dev
VLLM := build/vllm
WITH_VLLM = $(BIN)/python tests/integrations/vllm/run.py $(CURDIR)/$(VLLM)/bin/python
VLLM_PYTEST = $(WITH_VLLM) -m pytest --quiet --confcutdir tests/integrations/vllm
JOBS ?= $(shell nproc)
# Most tests spend their time waiting for other processes.
WORKERS ?= $(shell echo $$(($(JOBS) < 6 ? $(JOBS) + 1 : 8)))
export PATH := $(BIN):$(PATH)
export CMAKE_BUILD_PARALLEL_LEVEL ?= $(JOBS)
# Paths are made relative, so that clones in different folders share their objects.
ifneq ($(shell command -v ccache),)
export CMAKE_CXX_COMPILER_LAUNCHER ?= ccache
export CMAKE_CUDA_COMPILER_LAUNCHER ?= ccache
export CCACHE_BASEDIR ?= $(CURDIR)
export CCACHE_NOHASHDIR ?= 1
endif
export CXXFLAGS += -fmacro-prefix-map=$(CURDIR)/=
# The scheduler counts a core that runs only such a program as free, which it does not for `nice`.
WHEN_IDLE = $(shell chrt --idle 0 true 2>/dev/null && echo chrt --idle 0 || echo nice -n 19)
MAKEFLAGS += --no-print-directory

# pip compiles no bytecode, since little of torch is ever imported. Python must then cache what is.
unexport PYTHONDONTWRITEBYTECODE
INSTALL := $(BIN)/pip install --quiet --no-compile

# With no GPU here, one architecture will do: its PTX runs on every later one. Wheels get them all.
CHOSEN_CUDAARCHS := $(CUDAARCHS)
ifeq ($(wildcard /dev/nvidiactl /dev/dxg),)
export CUDAARCHS ?= 80
endif

CXX_FILES = $(shell find cmake engine backends bindings benchmarks examples tests -name '*.h' -o -name '*.cc' -o -name '*.cu')
SETTINGS = -Cbuild-dir=$(BUILD) -Ccmake.define.CMAKE_EXPORT_COMPILE_COMMANDS=ON
STRICT = -Ccmake.define.CROSSDOCK_TESTS=ON -Ccmake.define.CMAKE_COMPILE_WARNING_AS_ERROR=ON

# The system packages of all the goals are asked for at once.
goals = $(filter $(1),$(or $(MAKECMDGOALS),demo))
NEEDS := $(if $(call goals,test-all test-rdma test-rdma-profiles bench-rdma),test-all,$\
	$(if $(call goals,test test-python test-slow test-install test-wheels test-nixl-versions soak bench-libfabric),test,$\
	$(if $(call goals,build tidy fuzz test-% bench%),build,demo)))

.PHONY: demo test test-all build package wheels test-wheels system-packages lint tidy format clean soak
.PHONY: test-engine test-python test-slow test-rdma test-rdma-profiles test-install test-vllm
.PHONY: test-processes lint-and-test-engine test-torch-suite test-inductor test-sglang test-nixl-versions
.PHONY: bench-compression bench-overlap bench-vllm bench-channel bench-multipath bench-nccl-plugin bench-nccl-plugin-paths
.PHONY: bench bench-rdma bench-libfabric bench-latency bench-threads bench-ep bench-weights bench-kv bench-scale bench-growth bench-distributed

demo: $(VENV)/.build
	@$(MAKE) -j2 package $(VENV)/.demo
	$(BIN)/crossdock demo

# The Python tests often leave a core idle, so the rest runs beside them.
test: build
	@$(MAKE) -j2 --assume-old=build test-python lint-and-test-engine

# The sanitizers' builds and clang-tidy take only the time that the tests leave idle.
test-all: build $(VENV)/.checks
	@$(MAKE) -j3 --assume-old=build test-processes lint-and-test-engine build-sanitized
	@$(MAKE) -j$(JOBS) --output-sync $(addprefix --assume-old=,build $(SANITIZED_BUILDS)) \
		test-thread test-address $(FUZZERS)

# clang-tidy reads the build folder, which the slow tests configure again, so it starts after them.
test-processes: test-python
	@$(MAKE) --assume-old=build test-slow
	@$(MAKE) --assume-old=build test-rdma tidy

lint-and-test-engine: test-engine
	@$(MAKE) lint

# The compiler needs only a few small packages, so pip installs the large ones meanwhile.
build: $(VENV)/.build
	@$(MAKE) -j2 package $(VENV)/.dev CHECKS='$(STRICT)'

package: $(VENV)/.build
	$(INSTALL) --no-build-isolation --no-deps --editable . $(SETTINGS) $(CHECKS)

# One wheel for each of these, in dist/.
WHEEL_PYTHONS ?= $(shell $(PYTHON) -c 'import sysconfig; print(sysconfig.get_python_version())')
WHEEL_PROCESSORS ?= x86_64 aarch64
wheels: $(VENV)/.wheels
	set -e; for processor in $(WHEEL_PROCESSORS); do for version in $(WHEEL_PYTHONS); do \
		CUDAARCHS='$(CHOSEN_CUDAARCHS)' PYTHON=$(BIN)/python wheels/build $$processor $$version; \
	done; done

system-packages:
	@PYTHON='$(PYTHON)' CXX='$(CXX)' requirements/system-packages $(NEEDS) $(if $(call goals,test-wheels),qemu-user)

lint: $(VENV)/.dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	PYTHONPATH=python $(BIN)/lint-imports --no-cache --no-logo
	$(BIN)/python tests/engine/layers.py
	nice $(BIN)/mypy
	@$(BIN)/clang-format --dry-run --Werror $(CXX_FILES)

# The compiler's own warnings are the build's to judge: clang finds fault with libstdc++.
tidy: build $(VENV)/.checks
	$(WHEN_IDLE) $(BIN)/run-clang-tidy.py -quiet -j $(JOBS) -p $(BUILD) -extra-arg=-Wno-error '\.(cc|cxx)$$'

test-engine: build
	$(BUILD)/engine_tests --gtest_brief=1

test-python: build
	$(BIN)/pytest --quiet -m 'not rdma and not slow' --numprocesses $(WORKERS) --dist loadgroup --no-loadscope-reorder

# Whole programs, installations, the limits at their full size, and a short soak.
test-slow: build
	$(BIN)/pytest --quiet -m 'slow and not rdma' --numprocesses $(JOBS) --dist loadfile

# One test pins 8 GiB. Under emulation, each plugin that pytest loads costs seconds.
test-rdma: build
ifneq ($(CI)$(shell command -v apt-get >/dev/null && command -v qemu-system-x86_64),)
	SOFTROCE_MEMORY=10G SOFTROCE_TIMEOUT=1200 PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 tests/system/vm/softroce-vm \
		$(BIN)/pytest --quiet -p pytest_timeout -m rdma tests/conformance tests/cli/test_check.py \
		tests/integrations/nccl/test_rdma.py $(ARGS)
else
	@echo "Skipping the rdma tests: they need QEMU, on Debian."
endif

# The whole conformance suite under each vendor's profile of the verbs shim. `test-rdma` runs a part of it.
PROFILES ?= connectx-infiniband connectx-roce broadcom intel
test-rdma-profiles: build
	set -e; for profile in $(PROFILES); do \
		SOFTROCE_MEMORY=10G SOFTROCE_TIMEOUT=1800 PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 tests/system/vm/softroce-vm \
			env LD_PRELOAD=$(CURDIR)/$(BUILD)/verbs_shim.so VERBS_SHIM=$$profile $(BIN)/pytest --quiet \
			-p pytest_timeout -m rdma -k 'not rdma-as and not libfabric' tests/conformance $(ARGS); \
	done

# `test-all` runs only the part that reuses the objects of `build`. The rest compiles from scratch, and installs torch.
test-install: build
	$(BIN)/pytest tests/system/install -o python_files='test_*.py slow_from_scratch.py' $(ARGS)

# Not part of `test-all`, since it builds the wheels, and emulates Arm.
test-wheels: wheels build
	set -e; for version in $(WHEEL_PYTHONS); do \
		WHEEL_PYTHON=$$version $(BIN)/pytest tests/system/install/slow_wheels.py $(ARGS); \
	done

# Not part of `test-all`: its venv takes 4.2 GB.
test-vllm: build $(VLLM)/.ready
	$(VLLM_PYTEST) tests/integrations/vllm/check_engine.py
	VLLM_SOURCE=$(CURDIR)/$(VLLM)/newest $(VLLM_PYTEST) tests/integrations/vllm/check_engine.py
	$(VLLM_PYTEST) tests/integrations/vllm/check_servers.py $(ARGS)
	$(VLLM_PYTEST) tests/integrations/vllm/check_weights.py
	$(VLLM_PYTEST) tests/integrations/vllm/check_experts.py
	$(BIN)/python tests/integrations/vllm/disaggregate.py $(CURDIR)/$(VLLM)/bin/python

# Not part of `test-all`: it needs the venv of `test-vllm`.
test-sglang: build $(VLLM)/sglang/.ready
	VLLM_SOURCE=$(CURDIR)/$(VLLM)/sglang $(WITH_VLLM) -m pytest --quiet --confcutdir tests/integrations/sglang \
		$(wildcard tests/integrations/sglang/check_*.py) $(ARGS)

# The plugin's tests against each NIXL that `crossdock nixl` accepts. Not part of `test-all`: each wheel takes 200 MB.
test-nixl-versions: build
	for version in $$($(BIN)/python -c 'from crossdock.cli.nixl import CHECKED_VERSIONS as each; print(*each)'); do \
		wheel=$(CURDIR)/build/nixl/$$version; \
		test -d $$wheel || $(INSTALL) --no-deps --target $$wheel nixl-cu13==$$version || exit; \
		PYTHONPATH=$$wheel $(BIN)/pytest tests/integrations/nixl $(ARGS) || exit; \
	done

# PyTorch's own distributed tests on our backend. Not part of `test-all`: they take minutes.
test-torch-suite: build
	$(BIN)/python tests/distributed/torch_suite.py $(ARGS)

# The experts' operators under torch.compile's default backend. Not part of `test-all`: it compiles C++.
test-inductor: build
	CROSSDOCK_TEST_INDUCTOR=1 $(BIN)/pytest tests/ep/test_compile.py $(ARGS)

# Ten minutes with a new seed, or ARGS='--seconds 60 --seed 7'. `test-all` runs a short one.
soak: build
	PYTHONPATH=tests $(BIN)/python -m system.soak $(ARGS)

# The engines and the loops that crossdock is compared with have no encryption.
bench-%: export CROSSDOCK_ENCRYPT ?= off

bench: build $(VENV)/.peers
	$(BIN)/python -m benchmarks $(ARGS)

bench-rdma: build
	$(BIN)/cmake --build $(BUILD) --target engine_cost
	$(BUILD)/engine_cost
	SOFTROCE_DEVICES=8 SOFTROCE_TIMEOUT=1800 tests/system/vm/softroce-vm $(BIN)/python -m benchmarks.many_rails
	tests/system/vm/softroce-vm $(BIN)/python -m benchmarks.rdma
	tests/system/vm/softroce-vm $(BIN)/python -m benchmarks.rdma_calls

bench-libfabric: build
	OPENBLAS_NUM_THREADS=1 $(BIN)/python -m benchmarks.libfabric $(ARGS)

bench-channel: build
	$(BIN)/cmake --build $(BUILD) --target channel_cost
	$(BUILD)/channel_cost

bench-latency: build
	$(BIN)/python -m benchmarks.latency

bench-threads: build
	$(BIN)/cmake --build $(BUILD) --target thread_scaling
	$(BUILD)/thread_scaling $(ARGS)

bench-multipath: build
	PYTHONPATH=tests $(BIN)/python -m benchmarks.multipath $(ARGS)

bench-nccl-plugin: build
	$(BIN)/python -m benchmarks.nccl_plugin

bench-nccl-plugin-paths: build
	PYTHONPATH=tests $(BIN)/python -m benchmarks.nccl_plugin_paths $(ARGS)

bench-ep: build
	$(BIN)/python -m benchmarks.experts $(ARGS)

bench-overlap: build
	PYTHONPATH=examples $(BIN)/python -m benchmarks.overlap $(ARGS)

bench-kv: build
	$(BIN)/python -m benchmarks.handoff $(ARGS)

bench-vllm: build $(VLLM)/.ready
	$(WITH_VLLM) tests/integrations/vllm/time_steps.py
	$(WITH_VLLM) tests/integrations/vllm/time_first_token.py $(ARGS)

# The first program downloads a real model, and checks it bit for bit.
bench-weights: build
	$(BIN)/python -m benchmarks.weights_model
	PYTHONPATH=tests $(BIN)/python -m benchmarks.weights $(ARGS)

# It downloads a real model.
bench-compression: build
	$(BIN)/cmake --build $(BUILD) --target codec_rate
	PYTHONPATH=tests $(BIN)/python -m benchmarks.compression $(ARGS)

bench-scale: build
	$(BIN)/python -m benchmarks.scale $(ARGS)

bench-growth: build
	$(BIN)/python -m benchmarks.growth
	$(BIN)/python -m benchmarks.handoff_backlog
	$(BIN)/python -m benchmarks.fairness

bench-distributed: build
	$(BIN)/python -m benchmarks.distributed $(ARGS)

format: $(VENV)/.dev
	$(BIN)/ruff check --fix --quiet --exit-zero
	$(BIN)/ruff format --quiet
	@$(BIN)/clang-format -i $(CXX_FILES)

clean:
	rm -rf build $(VENV)

$(BIN)/pip: | system-packages
	$(PYTHON) -m venv $(VENV)

$(VENV)/.build: requirements/build.txt | $(BIN)/pip
	$(INSTALL) --requirement $<
	touch $@

# The imports cache bytecode for programs that are run without make, and may not write any.
$(VENV)/.demo: requirements/demo.txt $(VENV)/.build
	$(INSTALL) --requirement $<
	$(BIN)/python -W ignore -c 'import msgspec, numpy, rich.table, torch, typer, zmq; from transformers import LlamaForCausalLM'
	touch $@

$(VENV)/.dev: requirements/dev.txt requirements/nixl.txt $(VENV)/.demo
	$(INSTALL) --requirement $<
	$(INSTALL) --no-deps --requirement requirements/nixl.txt
	$(BIN)/python -W ignore -c 'import hypothesis, pytest, ray'
	touch $@

$(VENV)/.checks: requirements/checks.txt $(VENV)/.build
	$(INSTALL) --requirement $<
	touch $@

$(VENV)/.wheels: requirements/wheels.txt $(VENV)/.build
	$(INSTALL) --requirement $<
	touch $@

$(VENV)/.peers: requirements/peers.txt $(VENV)/.demo
	$(INSTALL) --no-deps --requirement $<
	touch $@

$(VLLM)/.ready: tests/integrations/vllm/install.py
	$(PYTHON) -m venv $(VLLM)
	$(VLLM)/bin/python $<
	touch $@

$(VLLM)/sglang/.ready: tests/integrations/sglang/install.py $(VLLM)/.ready
	$(VLLM)/bin/python $< $(@D)
	touch $@

include tests/checks.mk
