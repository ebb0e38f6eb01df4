cmake_minimum_required(VERSION 3.18)
project(leanlstm LANGUAGES CXX)

include(native/engine.cmake)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED)

file(GLOB_RECURSE sources CONFIGURE_DEPENDS native/bindings/*.cpp)
nanobind_add_module(_native NOMINSIZE ${sources})
add_engine(_native)

install(TARGETS _native LIBRARY DESTINATION leanlstm)
