# Finds OpenSSL, and the two third-party libraries that are compiled in: {fmt}, and DLPack's header for the Python
# extension.

find_package(OpenSSL 3.0 QUIET)
if(NOT OPENSSL_FOUND)
  message(FATAL_ERROR "crossdock needs OpenSSL 3.0 or later, with its headers. Install libssl-dev (Debian, Ubuntu), "
                      "openssl-devel (Fedora, RHEL) or openssl (conda-forge), or set OPENSSL_ROOT_DIR.")
endif()

# {fmt} and DLPack may come from a Python package, such as torch, whose include folder holds many other headers. Torch's copy of
# pybind11 must not hide ours, so the compiler sees only links to the headers that were asked for.

set(linked_headers "${PROJECT_BINARY_DIR}/dependencies")
file(MAKE_DIRECTORY "${linked_headers}/dlpack")
include_directories(SYSTEM "${linked_headers}")

if(CROSSDOCK_PYTHON)
  find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
else()
  find_package(Python QUIET COMPONENTS Interpreter)
endif()
if(Python_FOUND)
  execute_process(COMMAND "${Python_EXECUTABLE}" -c "import sys; print(*filter(None, sys.path), sep=';', end='')"
                  OUTPUT_VARIABLE python_path)
endif()

# Sets `result` to the value of the header's `#define name`, or to 0.
function(read_definition result name)
  set(${result} 0 PARENT_SCOPE)
  foreach(header ${ARGN})
    if(EXISTS "${header}")
      file(STRINGS "${header}" line REGEX "^#define ${name} [0-9]+")
      if(line MATCHES " ([0-9]+)")
        set(${result} ${CMAKE_MATCH_1} PARENT_SCOPE)
      endif()
    endif()
  endforeach()
endfunction()

# No result is cached, because pip's build environment is in a new folder each time.
list(TRANSFORM python_path APPEND /torch/include OUTPUT_VARIABLE torch_headers)
find_path(FMT_HEADERS fmt/format.h PATHS ${torch_headers} NO_CACHE)
read_definition(fmt_version FMT_VERSION "${FMT_HEADERS}/fmt/core.h" "${FMT_HEADERS}/fmt/base.h")
if(fmt_version LESS 80100)
  message(FATAL_ERROR "crossdock needs the headers of {fmt} 8.1 or later. Install libfmt-dev (Debian, Ubuntu), "
                      "fmt-devel (Fedora, RHEL) or fmt (conda-forge), or set FMT_HEADERS to the folder that holds fmt/.")
endif()
message(STATUS "Found {fmt}: ${FMT_HEADERS}/fmt")
file(CREATE_LINK "${FMT_HEADERS}/fmt" "${linked_headers}/fmt" SYMBOLIC)

# Header-only {fmt} adds seconds to each file that is compiled. cmake/fmt.cc avoids that, but it depends on details that
# differ between releases, so it serves only the releases that it has been checked against: 9.1 and 12.1.
if(fmt_version MATCHES "^(901|1201)..$")
  add_library(fmt STATIC cmake/fmt.cc)
else()
  add_library(fmt INTERFACE)
  target_compile_definitions(fmt INTERFACE FMT_HEADER_ONLY)
endif()

# Versioned tensors need DLPack 1.0, which is newer than many systems' copy, and than torch's before 2.9.
function(link_dlpack_header)
  find_file(system_header dlpack/dlpack.h NO_CACHE)
  list(TRANSFORM python_path APPEND /tvm_ffi/include/dlpack/dlpack.h OUTPUT_VARIABLE from_tvm_ffi)
  list(TRANSFORM torch_headers APPEND /ATen/dlpack.h OUTPUT_VARIABLE from_torch)
  foreach(header ${from_tvm_ffi} ${system_header} ${from_torch})
    read_definition(major DLPACK_MAJOR_VERSION "${header}")
    if(major EQUAL 1)
      message(STATUS "Found DLPack: ${header}")
      file(CREATE_LINK "${header}" "${linked_headers}/dlpack/dlpack.h" SYMBOLIC)
      return()
    endif()
  endforeach()
  message(FATAL_ERROR "crossdock needs dlpack.h of DLPack 1. Run `pip install apache-tvm-ffi`, which ships it.")
endfunction()

if(CROSSDOCK_PYTHON)
  link_dlpack_header()
endif()
