# Alone, this builds and installs the C library and the operator library for ONNX Runtime. Under pip it also builds the
# Python extension, and puts all three into the package.
cmake_minimum_required(VERSION 3.18)
file(STRINGS pyproject.toml version REGEX "^version = ")
string(REGEX MATCH "[0-9.]+" version "${version}")
file(STRINGS native/include/leanlstm.h abi_version REGEX "define LEANLSTM_ABI_VERSION")
string(REGEX MATCH "[0-9]+" abi_version "${abi_version}")
project(leanlstm VERSION ${version} LANGUAGES CXX)

option(BUILD_SHARED_LIBS "Build libleanlstm as a shared library, and not a static one" ON)
option(LEANLSTM_SWEEP "Also build the sweep of tests/native, from the same objects" OFF)
if(NOT CMAKE_BUILD_TYPE AND NOT CMAKE_CONFIGURATION_TYPES AND CMAKE_SOURCE_DIR STREQUAL PROJECT_SOURCE_DIR)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "" FORCE)
endif()
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
if(NOT SKBUILD)
  set(CMAKE_CXX_VISIBILITY_PRESET hidden)
elseif(MSVC) # Python does not bring the DLL of the C++ runtime
  set(CMAKE_MSVC_RUNTIME_LIBRARY MultiThreaded)
endif()
if(WIN32)
  set(CMAKE_SHARED_LIBRARY_PREFIX "") # so that the DLLs have the same names with every compiler
endif()
include(native/engine.cmake)

# The standard library's templates would otherwise be exported too. A library that threads' destructors or ONNX Runtime
# still point into is never unloaded. A DLL exports only what is marked, and win32.cpp keeps it loaded.
function(export_only target)
  set(file ${CMAKE_CURRENT_BINARY_DIR}/${target}.exports)
  if(APPLE)
    list(JOIN ARGN "\n_" names)
    file(CONFIGURE OUTPUT ${file} CONTENT "_${names}\n")
    target_link_options(${target} PRIVATE LINKER:-exported_symbols_list,${file},-dead_strip)
  elseif(NOT WIN32)
    file(CONFIGURE OUTPUT ${file} CONTENT "{ global: ${ARGN}; local: *; };\n")
    target_link_options(${target} PRIVATE LINKER:--version-script=${file},-Bsymbolic,--gc-sections,-z,nodelete)
  endif()
endfunction()

add_library(leanlstm native/bindings/c/library.cpp ${engine_objects})
add_library(leanlstm::leanlstm ALIAS leanlstm)
include_engine(leanlstm)
set_target_properties(leanlstm PROPERTIES DEFINE_SYMBOL LEANLSTM_EXPORTS)
target_include_directories(leanlstm INTERFACE $<BUILD_INTERFACE:${native_dir}/include>)

# It holds its own engine, so that this one file is all that a server needs.
add_library(leanlstm_onnxruntime SHARED native/bindings/onnxruntime/operator_library.cpp ${engine_objects})
include_engine(leanlstm_onnxruntime)
export_only(leanlstm_onnxruntime RegisterCustomOps)

if(SKBUILD)
  include(native/bindings/python/extension.cmake)
else()
  include(native/bindings/c/install.cmake)
endif()
if(LEANLSTM_SWEEP)
  include(tests/native/sweep.cmake)
endif()
