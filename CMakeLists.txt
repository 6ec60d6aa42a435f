cmake_minimum_required(VERSION 3.24)

file(STRINGS pyproject.toml version REGEX "^version = ")
string(REGEX MATCH "[0-9]+\\.[0-9]+\\.[0-9]+" version "${version}")
project(crossdock VERSION ${version} LANGUAGES CXX)

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()

# The library loads its modules from its own folder, so they are all installed in one folder.
include(GNUInstallDirs)
if(SKBUILD)
  set(in_wheel ON)
  set(library_folder crossdock)
else()
  set(in_wheel OFF)
  set(library_folder "${CMAKE_INSTALL_LIBDIR}")
endif()

option(CROSSDOCK_PYTHON "Build the Python extension" ${in_wheel})
option(CROSSDOCK_CUDA "Build GPU support if nvcc is found" ON)
option(CROSSDOCK_TESTS "Build the C++ tests" OFF)
option(CROSSDOCK_FUZZERS "With the tests, build the fuzzers and instrument the parsers for them" OFF)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
set(CMAKE_INSTALL_RPATH "$ORIGIN")

set(warnings -Wall -Wextra -Wconversion -Wsign-conversion -Wshadow -Wno-missing-field-initializers)
add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:${warnings}>")
# A char is unsigned on aarch64. Making it so everywhere lets the strict build and the tests on x86-64 speak for both.
add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:-funsigned-char>")
include_directories("${PROJECT_SOURCE_DIR}" engine/include)
find_package(Threads REQUIRED)
include(cmake/unity.cmake)
include(cmake/dependencies.cmake)

file(GLOB engine_sources CONFIGURE_DEPENDS engine/*/*.cc backends/*.cc backends/*/*.cc)
list(FILTER engine_sources EXCLUDE REGEX "/engine/(ep|device_api|collectives)/[^/]*$")
add_library(engine OBJECT ${engine_sources})
target_link_libraries(engine PUBLIC fmt OpenSSL::SSL Threads::Threads ${CMAKE_DL_LIBS})
target_compile_options(engine PRIVATE -fno-semantic-interposition)

file(GLOB ep_sources CONFIGURE_DEPENDS engine/ep/*.cc engine/ep/host/*.cc)
add_library(ep OBJECT ${ep_sources})
target_link_libraries(ep PRIVATE fmt)
# The host's sums must round as the GPU's do, so the compiler must not fuse a product and a sum.
target_compile_options(ep PRIVATE -fno-semantic-interposition -ffp-contract=off)

file(GLOB device_api_sources CONFIGURE_DEPENDS engine/device_api/*.cc)
add_library(device_api OBJECT ${device_api_sources})
target_link_libraries(device_api PRIVATE fmt)

add_library(collectives OBJECT engine/collectives/kernels.cc)

add_library(crossdock SHARED)
target_link_libraries(crossdock PRIVATE engine ep device_api collectives)
target_link_options(crossdock PRIVATE LINKER:-Bsymbolic-functions)
include(cmake/package.cmake)

include(backends/modules.cmake)

if(CROSSDOCK_CUDA)
  include(engine/device/cuda/cuda.cmake)
endif()

# The NIXL plugin finds the engine from its own folder, or through a link beside the link that NIXL loads. The plugin is
# never unloaded, since an agent's threads may still be running when NIXL closes it at exit.
file(GLOB nixl_sources CONFIGURE_DEPENDS bindings/nixl/*.cc)
add_library(plugin_CROSSDOCK MODULE ${nixl_sources})
target_link_libraries(plugin_CROSSDOCK PRIVATE crossdock fmt)
target_compile_definitions(plugin_CROSSDOCK PRIVATE CROSSDOCK_VERSION="${PROJECT_VERSION}")
target_link_options(plugin_CROSSDOCK PRIVATE LINKER:-z,defs LINKER:-z,nodelete)
set_target_properties(plugin_CROSSDOCK PROPERTIES INSTALL_RPATH "$ORIGIN/crossdock:$ORIGIN/..")
install(TARGETS plugin_CROSSDOCK LIBRARY DESTINATION "${library_folder}/nixl_plugins")

# The NCCL plugin is never unloaded either, since its endpoint outlives NCCL's communicators. When NCCL 2.27 to 2.29 close
# a plugin they forget its path, and later ask for libnccl-net.so. The soname lets the loader answer with this library.
file(GLOB nccl_net_sources CONFIGURE_DEPENDS bindings/nccl_net/*.cc)
add_library(nccl-net-crossdock MODULE ${nccl_net_sources})
target_link_libraries(nccl-net-crossdock PRIVATE crossdock)
target_link_options(nccl-net-crossdock PRIVATE LINKER:-z,defs LINKER:-z,nodelete LINKER:-soname,libnccl-net.so)
install(TARGETS nccl-net-crossdock LIBRARY DESTINATION "${library_folder}")

if(CROSSDOCK_PYTHON)
  set(PYBIND11_FINDPYTHON ON)
  find_package(pybind11 3.0 CONFIG REQUIRED)
  file(GLOB binding_sources CONFIGURE_DEPENDS bindings/python/*.cc)
  pybind11_add_module(_native NO_EXTRAS ${binding_sources})
  target_link_libraries(_native PRIVATE crossdock fmt)
  # A small transfer makes a dozen calls into the engine and into Python, and each saves a jump.
  target_compile_options(_native PRIVATE -fno-plt)
  install(TARGETS _native LIBRARY DESTINATION "${library_folder}")
endif()

if(CROSSDOCK_TESTS)
  include(cmake/tests.cmake)
  target_link_libraries(engine_tests PRIVATE device_api)
  if(TARGET crossdock_libfabric)
    include(cmake/libfabric_tests.cmake)
  endif()
endif()

group_sources()
