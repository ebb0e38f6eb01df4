cmake_minimum_required(VERSION 3.18)
project(leanlstm LANGUAGES CXX)

include(native/engine.cmake)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED)

set(sources binding tensors onnx/binding onnx/operator training/binding)
list(TRANSFORM sources REPLACE ".+" "native/\\0.cpp")
nanobind_add_module(_native NOMINSIZE ${sources})
add_engine(_native)

install(TARGETS _native LIBRARY DESTINATION leanlstm)
