# The C++ tests, the fuzzers and the engine's benchmark. They link the engine's objects directly, to reach what the
# library hides. CMakePresets.json builds them under the sanitizers.

find_package(GTest REQUIRED)

file(GLOB_RECURSE test_sources CONFIGURE_DEPENDS tests/engine/*.cc)
# The sanitizers' presets turn this off, since they would have to compile engine/ep for it.
option(CROSSDOCK_EXPERT_TESTS "With the tests, build those of expert groups" ON)
if(NOT CROSSDOCK_EXPERT_TESTS)
  list(FILTER test_sources EXCLUDE REGEX "/tests/engine/ep/[^/]*$")
endif()
add_executable(engine_tests ${test_sources})
target_link_libraries(engine_tests PRIVATE engine GTest::gtest_main)
if(CROSSDOCK_EXPERT_TESTS)
  target_link_libraries(engine_tests PRIVATE ep)
endif()
target_compile_options(engine_tests PRIVATE -O0) # Optimizing the tests takes longer than it saves.
# tests/engine/channel/hot_path_test.cc counts the calls of operator new, and the locks that are taken.
target_link_options(engine_tests PRIVATE LINKER:--wrap=_Znwm LINKER:--wrap=pthread_mutex_lock)

if(TARGET crossdock_cuda)
  include(cmake/gpu_tests.cmake)
endif()

add_executable(channel_cost EXCLUDE_FROM_ALL benchmarks/channel_cost.cc)
target_link_libraries(channel_cost PRIVATE engine)

add_executable(codec_rate EXCLUDE_FROM_ALL benchmarks/codec_rate.cc)
target_link_libraries(codec_rate PRIVATE engine)

add_executable(engine_cost EXCLUDE_FROM_ALL benchmarks/engine_cost.cc)
target_link_libraries(engine_cost PRIVATE engine)

add_executable(thread_scaling EXCLUDE_FROM_ALL benchmarks/thread_scaling.cc)
target_link_libraries(thread_scaling PRIVATE crossdock)

# Every build defines this target, so that clang-tidy knows how to read its source.
add_library(fuzz_targets OBJECT EXCLUDE_FROM_ALL tests/system/fuzz/fuzzers.cc)
target_link_libraries(fuzz_targets PRIVATE fmt GTest::gtest)

if(CROSSDOCK_FUZZERS)
  add_library(coverage OBJECT tests/system/fuzz/coverage.cc)
  target_compile_options(coverage PRIVATE -O2 -fno-sanitize=all)

  # Coverage slows code down, so only the code that parses outside input reports it.
  set(parses_input "/engine/(wire|stream|compression)/|/engine/.*(channel_calls|framed_stream|tls_stream|listener|served_state|rpc_server|setting|device_list|layout)")
  set(parser_sources ${engine_sources})
  list(FILTER parser_sources INCLUDE REGEX "${parses_input}")
  list(FILTER engine_sources EXCLUDE REGEX "${parses_input}")
  set_target_properties(engine PROPERTIES SOURCES "${engine_sources}")
  add_library(parsers OBJECT ${parser_sources})
  target_link_libraries(parsers PRIVATE fmt OpenSSL::SSL)
  target_compile_options(parsers PRIVATE -fsanitize-coverage=trace-pc,trace-cmp)
  target_sources(engine INTERFACE $<TARGET_OBJECTS:parsers> $<TARGET_OBJECTS:coverage>)
  target_link_options(engine INTERFACE LINKER:--wrap=__sanitizer_cov_trace_pc)

  # The Python package atheris ships libFuzzer, so the fuzzers need no clang.
  find_library(LIBFUZZER clang_rt.fuzzer_no_main PATHS ${python_path} NO_CACHE)
  if(LIBFUZZER)
    add_executable(fuzzers $<TARGET_OBJECTS:fuzz_targets>)
    target_link_libraries(fuzzers PRIVATE engine "${LIBFUZZER}" GTest::gtest)
  endif()
endif()
