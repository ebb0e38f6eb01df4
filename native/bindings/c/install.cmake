# Installs both libraries and the header, with a CMake package and a pkg-config file. The prefix can be moved.
include(GNUInstallDirs)
include(CMakePackageConfigHelpers)

# A C program's linker does not add the C++ runtime by itself.
set(runtime ${CMAKE_CXX_IMPLICIT_LINK_LIBRARIES})
list(FILTER runtime INCLUDE REGEX "^(stdc\\+\\+|c\\+\\+|m)$")
list(REMOVE_DUPLICATES runtime)
list(TRANSFORM runtime PREPEND -l OUTPUT_VARIABLE runtime_flags)
list(JOIN runtime_flags " " runtime_flags)
string(APPEND runtime_flags " ${CMAKE_THREAD_LIBS_INIT}")
if(BUILD_SHARED_LIBS)
  export_only(leanlstm leanlstm_*)
  set_target_properties(leanlstm PROPERTIES VERSION ${abi_version}.${PROJECT_VERSION_MINOR} SOVERSION ${abi_version})
  set(runtime_flags "")
else()
  target_link_libraries(leanlstm INTERFACE ${runtime})
endif()

set(package_dir ${CMAKE_INSTALL_LIBDIR}/cmake/leanlstm)
install(TARGETS leanlstm EXPORT leanlstm INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
install(TARGETS leanlstm_onnxruntime)
install(FILES ${native_dir}/include/leanlstm.h TYPE INCLUDE)
install(EXPORT leanlstm NAMESPACE leanlstm:: FILE leanlstmTargets.cmake DESTINATION ${package_dir})
file(CONFIGURE OUTPUT leanlstmConfig.cmake @ONLY CONTENT [[
include(CMakeFindDependencyMacro)
find_dependency(Threads)
include(${CMAKE_CURRENT_LIST_DIR}/leanlstmTargets.cmake)
]])
write_basic_package_version_file(leanlstmConfigVersion.cmake COMPATIBILITY AnyNewerVersion)
install(FILES ${PROJECT_BINARY_DIR}/leanlstmConfig.cmake ${PROJECT_BINARY_DIR}/leanlstmConfigVersion.cmake
        DESTINATION ${package_dir})

file(RELATIVE_PATH headers ${CMAKE_INSTALL_FULL_LIBDIR} ${CMAKE_INSTALL_FULL_INCLUDEDIR})
file(CONFIGURE OUTPUT leanlstm.pc @ONLY CONTENT [[
libdir=${pcfiledir}/..
includedir=${libdir}/@headers@

Name: leanlstm
Description: Runs recurrent models fast on a CPU
Version: @PROJECT_VERSION@
Cflags: -I${includedir}
Libs: -L${libdir} -lleanlstm @runtime_flags@
]])
install(FILES ${PROJECT_BINARY_DIR}/leanlstm.pc DESTINATION ${CMAKE_INSTALL_LIBDIR}/pkgconfig)
