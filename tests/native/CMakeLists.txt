# The sweep alone, with the kernels for tests, for `make sanitize` and `make emulate`.
cmake_minimum_required(VERSION 3.18)
project(sweep LANGUAGES CXX)

set(LEANLSTM_TEST_KERNELS ON)
include(../../native/engine.cmake)
include(sweep.cmake)
