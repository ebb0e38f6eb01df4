# The sweep: the loader, the packer, the executor and the kernels without Python.
set(here ${CMAKE_CURRENT_LIST_DIR})
file(GLOB sources CONFIGURE_DEPENDS ${here}/*.cpp)
file(GLOB training ${native_dir}/training/*.cpp)
add_executable(sweep ${sources} ${training} ${native_dir}/bindings/c/library.cpp ${engine_objects})
include_engine(sweep)
target_compile_definitions(sweep PRIVATE LEANLSTM_FROZEN_MODEL="${here}/../data/graph-version-1.safetensors")
target_link_libraries(sweep PRIVATE nlohmann_json::nlohmann_json)
target_link_options(sweep PRIVATE LINKER:--wrap=$<IF:$<BOOL:${WIN32}>,__imp_GetProcessAffinityMask,sched_getaffinity>) # see main.cpp

# Compiled apart, these small files would spend most of their time on the same standard headers.
list(REMOVE_ITEM sources ${here}/pages.cpp) # the macros of Windows would reach the others
set_target_properties(sweep PROPERTIES UNITY_BUILD ON UNITY_BUILD_MODE GROUP)
set_source_files_properties(${sources} PROPERTIES UNITY_GROUP cases)
