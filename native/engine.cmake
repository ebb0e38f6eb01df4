# The loader, the packer, the executor and the kernels, which need no Python. The extension and the sweep in tests/native are both built from here.
if(NOT CMAKE_CXX_COMPILER_ID MATCHES "GNU|Clang")
  message(FATAL_ERROR "The kernels use vector extensions, so they need GCC or Clang")
endif()
set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
find_package(Threads REQUIRED)

# A system package, or else the headers from PyPI.
find_package(nlohmann_json 3.9 QUIET)
if(NOT nlohmann_json_FOUND)
  if(NOT Python_EXECUTABLE)
    find_package(Python REQUIRED COMPONENTS Interpreter)
  endif()
  execute_process(COMMAND ${Python_EXECUTABLE} -c "import nlohmann_json; print(nlohmann_json.__path__[0])"
                  OUTPUT_VARIABLE json_dir OUTPUT_STRIP_TRAILING_WHITESPACE RESULT_VARIABLE json_missing)
  if(json_missing)
    message(FATAL_ERROR "The loader needs nlohmann/json: install the system's package, or pip install nlohmann-json")
  endif()
  add_library(nlohmann_json::nlohmann_json INTERFACE IMPORTED)
  target_include_directories(nlohmann_json::nlohmann_json INTERFACE ${json_dir}/include)
endif()

set(LEANLSTM_KERNELS "" CACHE STRING "The instruction sets to build beside `portable`; all of this processor's if empty")
set(native_dir ${CMAKE_CURRENT_LIST_DIR})

# The one kernel source, compiled for one instruction set. Only explicit multiply-adds are fused, so that every
# tile shape rounds alike.
function(add_kernels target name header)
  if(LEANLSTM_KERNELS AND NOT name STREQUAL "portable" AND NOT name IN_LIST LEANLSTM_KERNELS)
    return()
  endif()
  add_library(kernels_${name} OBJECT ${native_dir}/kernels.cpp)
  target_include_directories(kernels_${name} PRIVATE ${native_dir})
  target_compile_definitions(kernels_${name} PRIVATE LEANLSTM_ISA=${name} LEANLSTM_SIMD="simd/${header}.h")
  target_compile_options(kernels_${name} PRIVATE -Wall -Wextra -Wno-psabi -ffp-contract=off -fno-math-errno ${ARGN})
  target_link_libraries(${target} PRIVATE kernels_${name})
  string(TOUPPER ${name} upper)
  set_property(SOURCE ${native_dir}/dispatch.cpp APPEND PROPERTY COMPILE_DEFINITIONS LEANLSTM_WITH_${upper})
endfunction()

function(add_engine target)
  foreach(folder loader packer executor graph training)
    file(GLOB sources CONFIGURE_DEPENDS ${native_dir}/${folder}/*.cpp)
    target_sources(${target} PRIVATE ${sources})
  endforeach()
  target_sources(${target} PRIVATE ${native_dir}/dispatch.cpp)
  target_include_directories(${target} PRIVATE ${native_dir})
  target_compile_options(${target} PRIVATE -Wall -Wextra)
  target_link_libraries(${target} PRIVATE Threads::Threads nlohmann_json::nlohmann_json)

  set(quickly $<$<CONFIG:Release>:-O1>) # these two are for tests, and slow to compile
  add_kernels(${target} portable portable -DLEANLSTM_LANES=4)
  add_kernels(${target} portable8 portable -DLEANLSTM_LANES=8 ${quickly})
  add_kernels(${target} portable16 portable -DLEANLSTM_LANES=16 ${quickly})

  if(CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|AMD64|amd64)$")
    set(avx2 -mavx2 -mfma -mf16c)
    add_kernels(${target} avx2 avx2 ${avx2} -mtune=haswell)
    set(avx512bw ${avx2} -mavx512f -mavx512bw -mavx512dq -mavx512vl)
    add_kernels(${target} avx512bw avx512 ${avx512bw})
    add_kernels(${target} avx512 avx512 ${avx512bw} -mavx512vnni)
  elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "^(aarch64|arm64|ARM64)$")
    # GCC would move all of a tile's loads to the front, and run out of registers.
    set(neon $<$<CXX_COMPILER_ID:GNU>:-fno-schedule-insns>)
    add_kernels(${target} neon neon ${neon} -march=armv8-a)
    add_kernels(${target} neondot neon ${neon} -march=armv8.2-a+dotprod)
  endif()
endfunction()
