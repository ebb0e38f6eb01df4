# A toolchain for x86-64 Windows, with Debian's MinGW. Its POSIX flavour is the one that has std::thread.
set(CMAKE_SYSTEM_NAME Windows)
set(CMAKE_SYSTEM_PROCESSOR AMD64)
set(CMAKE_C_COMPILER x86_64-w64-mingw32-gcc-posix)
set(CMAKE_CXX_COMPILER x86_64-w64-mingw32-g++-posix)
set(CMAKE_DISABLE_FIND_PACKAGE_nlohmann_json ON) # Linux's copy would bring all of Linux's headers with it
