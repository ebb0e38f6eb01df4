cmake_minimum_required(VERSION 3.18)
project(leanlstm LANGUAGES CXX)

if(NOT CMAKE_CXX_COMPILER_ID MATCHES "GNU|Clang")
  message(FATAL_ERROR "The kernels use vector extensions, so they need GCC or Clang")
endif()
set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED)
find_package(Threads REQUIRED)

set(sources affine binding chain dispatch memo network pool recurrence tensors
            onnx/binding onnx/operator training/binding training/matrix training/pass)
list(TRANSFORM sources REPLACE ".+" "native/\\0.cpp")
nanobind_add_module(_native NOMINSIZE ${sources})
target_include_directories(_native PRIVATE native)
target_compile_options(_native PRIVATE -Wall -Wextra)
target_link_libraries(_native PRIVATE Threads::Threads)

# The one kernel source, compiled for one instruction set. Only explicit multiply-adds are fused, so that every
# tile shape rounds alike.
function(add_kernels name header)
  add_library(kernels_${name} OBJECT native/kernels/table.cpp)
  target_include_directories(kernels_${name} PRIVATE native)
  target_compile_definitions(kernels_${name} PRIVATE LEANLSTM_ISA=${name} LEANLSTM_SIMD="simd/${header}.h")
  target_compile_options(kernels_${name} PRIVATE -Wall -Wextra -Wno-psabi -ffp-contract=off ${ARGN})
  target_link_libraries(_native PRIVATE kernels_${name})
endfunction()

add_kernels(portable portable -DLEANLSTM_LANES=4)
add_kernels(portable8 portable -DLEANLSTM_LANES=8 -O1)
add_kernels(portable16 portable -DLEANLSTM_LANES=16 -O1)

if(CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|AMD64|amd64)$")
  set(avx2 -mavx2 -mfma -mf16c)
  set(avx512 ${avx2} -mavx512f -mavx512bw -mavx512dq -mavx512vl -mavx512vnni)
  add_kernels(avx2 avx2 ${avx2} -mtune=haswell)
  add_kernels(avx512 avx512 ${avx512})
  target_compile_definitions(_native PRIVATE LEANLSTM_X86)
endif()

install(TARGETS _native LIBRARY DESTINATION leanlstm)
