cmake_minimum_required(VERSION 3.24)
project(write_blocks LANGUAGES CXX)

find_package(crossdock 0.1 REQUIRED)

add_executable(write_blocks write_blocks.cc)
target_link_libraries(write_blocks PRIVATE crossdock::crossdock)
