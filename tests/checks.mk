# The C++ tests under sanitizers, and the fuzzers. For a longer search: make fuzz FUZZ_SECONDS=60 FUZZ_SEED=0

FUZZ_SEED ?= 1
FUZZ_LENGTH = $(if $(FUZZ_SECONDS),-max_total_time=$(FUZZ_SECONDS),-runs=$(1))
ENGINE_FUZZERS := ticket pattern grant frames settings compression
OWNER_FUZZERS := requests calls handshake
PYTHON_FUZZERS := message manifest handoff directory listing offer
FUZZERS := $(addprefix fuzz-,$(OWNER_FUZZERS) $(ENGINE_FUZZERS) $(PYTHON_FUZZERS))
SANITIZED_BUILDS := build-address build-fuzzers build-thread

.PHONY: build-sanitized $(SANITIZED_BUILDS) test-sanitizers test-address test-thread fuzz

# GCC 12's sanitizers can't start where the kernel randomises addresses by more than 28 bits.
SANITIZED_RUN = UBSAN_OPTIONS=print_stacktrace=1 TSAN_OPTIONS=halt_on_error=1 \
	$(shell setarch -R true 2>/dev/null && echo setarch -R)

# CMakePresets.json describes these builds.
build-address build-thread: build-%: $(VENV)/.build
	$(BIN)/cmake --preset $* --log-level=WARNING
	$(BIN)/cmake --build --preset $*

# CMake looks for libFuzzer in atheris, so it configures again once that is installed.
build-fuzzers: $(VENV)/.checks
	$(BIN)/cmake --preset address --log-level=WARNING
	$(BIN)/cmake --build --preset fuzzers

build-sanitized:
	@set -e; for target in $(SANITIZED_BUILDS); do $(WHEN_IDLE) $(MAKE) $$target; done

test-sanitizers:
	@$(MAKE) -j$(JOBS) --output-sync test-address test-thread

# Each of these cases takes seconds under a sanitizer, so only one runs for each kind of fault. `test-engine` runs all.
LEFT_OUT := $(subst $() ,:,$(addprefix Rails/EveryPosition.*/,0 1 3 4 5 6 8 10 11 13 14 15))
# These suites have only one thread.
test-thread: LEFT_OUT := $(LEFT_OUT):Seeded/Layouts.*:Overlap/RandomTargets.*

test-address test-thread: test-%: build-%
	$(SANITIZED_RUN) build/$*/engine_tests --gtest_brief=1 '--gtest_filter=-$(LEFT_OUT)'

fuzz: build $(VENV)/.checks
	@$(MAKE) -j$(JOBS) --output-sync $(FUZZERS)

# A frame of two blocks is longer than any other input needs to be.
FUZZ_BYTES = $(if $(filter compression,$*),8192,4096)

# Each run starts from its seeds alone. A failing input is kept beside the log: give it as the corpus to repeat it.
define run_fuzzer
	@rm -rf build/fuzz/$* && mkdir -p build/fuzz/$*/corpus
	@$(1) $* build/fuzz/$*/corpus -seed=$(FUZZ_SEED) $(call FUZZ_LENGTH,$(2)) -max_len=$(FUZZ_BYTES) -timeout=60 \
		-artifact_prefix=build/fuzz/$*/ >build/fuzz/$*/log 2>&1 || { tail -n 80 build/fuzz/$*/log; exit 1; }
	@printf '%-10s' $*; grep 'DONE.* ft: ' build/fuzz/$*/log || { echo "it saw no coverage"; exit 1; }
endef

$(ENGINE_FUZZERS:%=fuzz-%): fuzz-%: build-fuzzers
	$(call run_fuzzer,$(SANITIZED_RUN) build/address/fuzzers,10000)

$(OWNER_FUZZERS:%=fuzz-%): fuzz-%: build-fuzzers
	$(call run_fuzzer,$(SANITIZED_RUN) build/address/fuzzers,3000)

$(PYTHON_FUZZERS:%=fuzz-%): fuzz-%:
	$(call run_fuzzer,$(BIN)/python tests/system/fuzz/fuzzers.py,20000)
