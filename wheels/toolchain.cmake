# Tells CMake to build for $WHEEL_PROCESSOR, with only what wheels/prepare has put in build/wheels.

cmake_path(SET work NORMALIZE "${CMAKE_CURRENT_LIST_DIR}/../build/wheels")
set(tools "${work}/toolchain")
set(root "${work}/$ENV{WHEEL_PROCESSOR}")

set(CMAKE_SYSTEM_NAME Linux)
set(CMAKE_SYSTEM_PROCESSOR "$ENV{WHEEL_PROCESSOR}")
set(CMAKE_CXX_COMPILER "${tools}/bin/${CMAKE_SYSTEM_PROCESSOR}-conda-linux-gnu-g++")
set(CMAKE_CUDA_COMPILER "${tools}/bin/nvcc")
set(CMAKE_CUDA_HOST_COMPILER "${CMAKE_CXX_COMPILER}")
if(CMAKE_SYSTEM_PROCESSOR STREQUAL aarch64)
  set(CMAKE_CUDA_FLAGS_INIT "-target-dir sbsa-linux")
endif()

# A static library's symbols stay hidden, so that they never mix with those of another copy in the process.
foreach(kind SHARED MODULE)
  set(CMAKE_${kind}_LINKER_FLAGS_INIT "-L${root}/libstdc++ -Wl,--exclude-libs,ALL")
endforeach()

set(FMT_HEADERS "${tools}/include")
set(OPENSSL_USE_STATIC_LIBS ON)
set(OPENSSL_INCLUDE_DIR "${root}/include" CACHE PATH "")
set(OPENSSL_SSL_LIBRARY "${root}/lib/libssl.a" CACHE FILEPATH "")
set(OPENSSL_CRYPTO_LIBRARY "${root}/lib/libcrypto.a" CACHE FILEPATH "")
set(CMAKE_DISABLE_FIND_PACKAGE_PkgConfig ON) # It would describe the OpenSSL of the machine that builds.

set(REQUIRE_EVERY_TRANSPORT ON)
foreach(name VERBS UCX FABRIC)
  set(${name}_HEADERS "${root}/include")
endforeach()
set(VERBS_LIBRARY "${root}/lib/libibverbs.so")
set(UCP_LIBRARY "${root}/lib/libucp.so")
set(UCS_LIBRARY "${root}/lib/libucs.so")
set(FABRIC_LIBRARY "${root}/lib/libfabric.so")
set(VERBS_IS_RECENT ON) # The check would link a program to Debian's library, which needs a newer glibc.
