find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED)

file(GLOB sources CONFIGURE_DEPENDS ${native_dir}/bindings/python/*.cpp ${native_dir}/training/*.cpp)
nanobind_add_module(_native NOMINSIZE ${sources} ${native_dir}/bindings/onnxruntime/session_operators.cpp)
include_engine(_native)

if(WIN32)
  # C++ could cross into a DLL only with marks on its classes and a runtime in common, so it holds its own engine.
  target_sources(_native PRIVATE ${engine_objects})
  set_target_properties(leanlstm PROPERTIES IMPORT_PREFIX "" IMPORT_SUFFIX .lib) # as runtime/libraries.py has it
else()
  # It runs on the package's libleanlstm, which therefore also exports the C++ names of its own namespace.
  export_only(leanlstm leanlstm_* _ZN8leanlstm* _ZNK8leanlstm* _ZTVN8leanlstm*)
  target_link_libraries(_native PRIVATE leanlstm)
  set_target_properties(_native PROPERTIES INSTALL_RPATH $<IF:$<PLATFORM_ID:Darwin>,@loader_path,$ORIGIN>)
endif()

install(TARGETS _native leanlstm DESTINATION leanlstm)
install(TARGETS leanlstm_onnxruntime LIBRARY DESTINATION leanlstm RUNTIME DESTINATION leanlstm ARCHIVE EXCLUDE_FROM_ALL)
install(FILES ${native_dir}/include/leanlstm.h DESTINATION leanlstm/include)
