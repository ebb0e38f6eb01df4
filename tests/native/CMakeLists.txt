# The sweep: the loader, the packer, the executor and the kernels without Python, for `make sanitize` and `make emulate`.
cmake_minimum_required(VERSION 3.18)
project(sweep LANGUAGES CXX)

include(../../native/engine.cmake)
set(sources description.cpp files.cpp graphs.cpp main.cpp networks.cpp previews.cpp products.cpp random_network.cpp training.cpp weights.cpp)
add_executable(sweep ${sources})
add_engine(sweep)
target_link_options(sweep PRIVATE -Wl,--wrap=sched_getaffinity) # see main.cpp

# Compiled apart, these small files would spend most of their time on the same standard headers.
set_target_properties(sweep PROPERTIES UNITY_BUILD ON UNITY_BUILD_MODE GROUP)
set_source_files_properties(${sources} PROPERTIES UNITY_GROUP cases)
