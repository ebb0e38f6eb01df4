# The C library as one WebAssembly module, which needs none of Emscripten's JavaScript. `make wasm` builds it.
cmake_minimum_required(VERSION 3.18)
project(leanlstm_wasm LANGUAGES CXX)

set(CMAKE_CXX_FLAGS_RELEASE "-Os -DNDEBUG")
add_compile_options(-msimd128 -fwasm-exceptions -sSUPPORT_LONGJMP=0)
include(../native/engine.cmake)
foreach(target executor packer kernels_simd128 kernels_relaxed kernels_relaxed_signed)
  add_gnu_options(${target} -O2)
endforeach()
add_gnu_options(loader -Os)
add_gnu_options(graph -Os)

add_executable(engine ${native_dir}/bindings/c/library.cpp ${engine_objects})
include_engine(engine)
set_target_properties(engine PROPERTIES SUFFIX .wasm)

set(exports error_message load_bytes model_digest model_instruction_set input output run step
            stream_open stream_run stream_state stream_resume stream_reset stream_copy stream_free)
list(TRANSFORM exports PREPEND _leanlstm_)
list(JOIN exports , exports)
# Below 2 GB, an address is a positive number in JavaScript too. Above -O1, Emscripten needs a newer Binaryen than
# conda-forge pairs it with.
target_link_options(engine PRIVATE -O1 -Wno-version-check -msimd128 -fwasm-exceptions --no-entry -sSUPPORT_LONGJMP=0 -sEXPORTED_FUNCTIONS=_malloc,_free,${exports}
                    -sALLOW_MEMORY_GROWTH -sINITIAL_HEAP=16MB -sMAXIMUM_MEMORY=2GB -sSTACK_SIZE=1MB -sFILESYSTEM=0)

set(features simd relaxed-simd exception-handling bulk-memory nontrapping-float-to-int sign-ext reference-types multivalue)
list(TRANSFORM features PREPEND --enable-)
# Hosts compile each function at its first call, so inlining would make a first answer wait for code that never runs.
add_custom_command(OUTPUT ${PROJECT_SOURCE_DIR}/src/wasm.js DEPENDS engine embed.js
                   COMMAND wasm-opt -O2 --one-caller-inline-max-function-size=40 --strip-debug ${features} $<TARGET_FILE:engine> -o smaller.wasm
                   COMMAND node ${PROJECT_SOURCE_DIR}/embed.js smaller.wasm)
add_custom_target(package ALL DEPENDS ${PROJECT_SOURCE_DIR}/src/wasm.js)
