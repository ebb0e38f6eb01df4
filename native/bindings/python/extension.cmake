# The extension runs on the package's libleanlstm, which therefore also exports the C++ names of its own namespace.
export_only(leanlstm leanlstm_* _ZN8leanlstm* _ZNK8leanlstm* _ZTVN8leanlstm*)
set_target_properties(leanlstm PROPERTIES WINDOWS_EXPORT_ALL_SYMBOLS ON)

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED)

file(GLOB sources CONFIGURE_DEPENDS ${native_dir}/bindings/python/*.cpp ${native_dir}/training/*.cpp)
nanobind_add_module(_native NOMINSIZE ${sources} ${native_dir}/bindings/onnxruntime/session_operators.cpp)
include_engine(_native)
target_link_libraries(_native PRIVATE leanlstm)
set_target_properties(_native PROPERTIES INSTALL_RPATH $<IF:$<PLATFORM_ID:Darwin>,@loader_path,$ORIGIN>)

install(TARGETS _native leanlstm leanlstm_onnxruntime DESTINATION leanlstm)
install(FILES ${native_dir}/include/leanlstm.h DESTINATION leanlstm/include)
