# The sweep: the loader, the packer, the executor and the kernels without Python, for `make sanitize` and `make emulate`.
cmake_minimum_required(VERSION 3.18)
project(sweep LANGUAGES CXX)

set(LEANLSTM_TEST_KERNELS ON)
include(../../native/engine.cmake)
file(GLOB sources CONFIGURE_DEPENDS *.cpp)
file(GLOB training ${native_dir}/training/*.cpp)
add_executable(sweep ${sources} ${training} ${native_dir}/bindings/c/library.cpp ${engine_objects})
include_engine(sweep)
target_compile_definitions(sweep PRIVATE LEANLSTM_FROZEN_MODEL="${PROJECT_SOURCE_DIR}/../data/graph-version-1.safetensors")
target_link_libraries(sweep PRIVATE nlohmann_json::nlohmann_json)
target_link_options(sweep PRIVATE -Wl,--wrap=sched_getaffinity) # see main.cpp

# Compiled apart, these small files would spend most of their time on the same standard headers.
set_target_properties(sweep PROPERTIES UNITY_BUILD ON UNITY_BUILD_MODE GROUP)
set_source_files_properties(${sources} PROPERTIES UNITY_GROUP cases)
