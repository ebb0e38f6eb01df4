# A toolchain for macOS on Arm, with Zig's Clang and its copy of Apple's headers.
set(CMAKE_SYSTEM_NAME Darwin)
set(CMAKE_SYSTEM_PROCESSOR arm64)
execute_process(COMMAND python -c "import ziglang; print(ziglang.__path__[0], end='')" OUTPUT_VARIABLE zig_dir
                COMMAND_ERROR_IS_FATAL ANY)
set(CMAKE_CXX_COMPILER ${zig_dir}/zig c++ -target aarch64-macos.11.0)
set(CMAKE_INSTALL_NAME_TOOL false) # CMake asks for one, but only installing would run it
set(CMAKE_DISABLE_FIND_PACKAGE_nlohmann_json ON) # Linux's copy would bring all of Linux's headers with it
