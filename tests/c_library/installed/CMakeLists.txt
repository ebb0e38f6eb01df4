# Builds the example against an installed prefix, as a user's project would.
cmake_minimum_required(VERSION 3.18)
project(installed LANGUAGES C)

find_package(leanlstm REQUIRED)
add_executable(stream_wav ../../../examples/stream_wav.c)
target_link_libraries(stream_wav PRIVATE leanlstm::leanlstm)
