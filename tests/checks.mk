# The C++ tests under sanitizers, and the fuzzers. For a longer search: make fuzz FUZZ_SECONDS=60 FUZZ_SEED=0

SANITIZED := build/sanitized
FUZZ_SEED ?= 1
FUZZ_LENGTH = $(if $(FUZZ_SECONDS),-max_total_time=$(FUZZ_SECONDS),-runs=$(1))
ENGINE_FUZZERS := ticket pattern grant frames settings
OWNER_FUZZERS := lane calls
PYTHON_FUZZERS := message manifest handoff directory listing

.PHONY: build-sanitized test-sanitizers test-address test-thread fuzz

# Each unit is compiled as one file, in a fraction of the time. So its sources can't share a private name.
UNITS := parsers core rails backends
unit_parsers := $(patsubst %,engine/core/%.cc,channel device_list layout protocol service setting_text settings ticket wire) \
	$(wildcard engine/core/messages/*.cc)
unit_core := $(filter-out $(unit_parsers),$(wildcard engine/os/*.cc engine/device/*.cc engine/core/*.cc))
unit_rails := $(wildcard engine/core/rails/*.cc)
unit_backends := $(wildcard backends/*.cc backends/*/*.cc)
unit_tests := $(wildcard tests/engine/*.cc)
unit_fuzzers := tests/system/fuzz/fuzzers.cc

sanitize_address := -fsanitize=address,undefined,float-cast-overflow -fno-sanitize-recover=all -D_GLIBCXX_ASSERTIONS
sanitize_thread := -fsanitize=thread
$(SANITIZED)/address/parsers.o: COVERAGE := -fsanitize-coverage=trace-pc,trace-cmp
COVERAGE_HOOK := -Wl,--wrap=__sanitizer_cov_trace_pc

define sanitized_build
$(patsubst %,$(SANITIZED)/$(1)/%.o,$(UNITS) tests fuzzers): $(SANITIZED)/$(1)/%.o: tests/checks.mk
	@mkdir -p $$(@D)
	@echo "Compiling $$@"
	@$(shell command -v ccache) $(CXX) -std=c++20 -O0 -g1 -w -I. -Iengine/include $(sanitize_$(1)) $$(COVERAGE) -MMD -MP \
		$$(addprefix -include ,$$(unit_$$*)) -c $(SANITIZED)/empty.cc -o $$@

$(SANITIZED)/$(1)/engine_tests: $(patsubst %,$(SANITIZED)/$(1)/%.o,$(UNITS) tests)
	$(CXX) $(sanitize_$(1)) $(COVERAGE_HOOK) $$^ -lgtest_main -lgtest -pthread -ldl -o $$@

$(foreach unit,$(UNITS) tests fuzzers,$(eval $(SANITIZED)/$(1)/$(unit).o: $(unit_$(unit)) | $(SANITIZED)/empty.cc))
endef
$(foreach kind,address thread,$(eval $(call sanitized_build,$(kind))))
-include $(wildcard $(SANITIZED)/*/*.d)

$(SANITIZED)/empty.cc: | system-packages
	@mkdir -p $(@D)
	@touch $@

$(SANITIZED)/coverage.o: tests/system/fuzz/coverage.cc | $(SANITIZED)/empty.cc
	$(CXX) -std=c++20 -O2 -c $< -o $@

$(SANITIZED)/address/engine_tests: $(SANITIZED)/coverage.o

# atheris brings libFuzzer, so no clang is needed.
$(SANITIZED)/fuzzers: $(patsubst %,$(SANITIZED)/address/%.o,$(UNITS) fuzzers) $(SANITIZED)/coverage.o | $(VENV)/.checks
	$(CXX) $(sanitize_address) $(COVERAGE_HOOK) $^ \
		"$$($(BIN)/python -c 'import atheris; print(atheris.path())')/libclang_rt.fuzzer_no_main.a" \
		-lgtest -pthread -ldl -o $@

# GCC 12's sanitizers can't start where the kernel randomises addresses by more than 28 bits.
SANITIZED_RUN = UBSAN_OPTIONS=print_stacktrace=1 TSAN_OPTIONS=halt_on_error=1 \
	$(shell setarch -R true 2>/dev/null && echo setarch -R)

build-sanitized:
	@nice -n 19 $(MAKE) -j$(JOBS) $(addprefix $(SANITIZED)/,address/engine_tests thread/engine_tests address/fuzzers.o)

test-sanitizers:
	@$(MAKE) -j$(JOBS) --output-sync test-address test-thread

# Each of these takes seconds here, so only four run: one for each mishap. `test-engine` runs all.
LEFT_OUT := $(subst $() ,:,$(addprefix Rails/EveryPosition.*/,0 1 3 4 5 6 8 10 11 13 14 15))

test-address test-thread: test-%: $(SANITIZED)/%/engine_tests
	$(SANITIZED_RUN) $< --gtest_brief=1 '--gtest_filter=-$(LEFT_OUT)'

fuzz: build $(VENV)/.checks
	@$(MAKE) -j$(JOBS) --output-sync \
		$(addprefix fuzz-,$(ENGINE_FUZZERS) $(OWNER_FUZZERS) $(PYTHON_FUZZERS))

# Each run starts from its seeds alone. A failing input is kept beside the log: give it as the corpus to repeat it.
define run_fuzzer
	@rm -rf build/fuzz/$* && mkdir -p build/fuzz/$*/corpus
	@$(1) $* build/fuzz/$*/corpus -seed=$(FUZZ_SEED) $(call FUZZ_LENGTH,$(2)) -max_len=4096 -timeout=60 \
		-artifact_prefix=build/fuzz/$*/ >build/fuzz/$*/log 2>&1 || { tail -n 80 build/fuzz/$*/log; exit 1; }
	@printf '%-10s' $*; grep 'DONE.* ft: ' build/fuzz/$*/log || { echo "it saw no coverage"; exit 1; }
endef

$(ENGINE_FUZZERS:%=fuzz-%): fuzz-%: $(SANITIZED)/fuzzers
	$(call run_fuzzer,$(SANITIZED_RUN) $<,10000)

$(OWNER_FUZZERS:%=fuzz-%): fuzz-%: $(SANITIZED)/fuzzers
	$(call run_fuzzer,$(SANITIZED_RUN) $<,3000)

$(PYTHON_FUZZERS:%=fuzz-%): fuzz-%:
	$(call run_fuzzer,$(BIN)/python tests/system/fuzz/fuzzers.py,20000)
