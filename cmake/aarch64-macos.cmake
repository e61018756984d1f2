# Cross-compiles for Apple silicon from Linux, with what scripts/macos_sdk.sh puts in build-tools/macos.
cmake_path(GET CMAKE_CURRENT_LIST_DIR PARENT_PATH bitsmith_root)
set(bitsmith_macos ${bitsmith_root}/build-tools/macos)

set(CMAKE_SYSTEM_NAME Darwin)
set(CMAKE_SYSTEM_VERSION 23.0.0)
set(CMAKE_SYSTEM_PROCESSOR arm64)
set(CMAKE_OSX_SYSROOT ${bitsmith_macos}/sdk)
set(CMAKE_CXX_COMPILER /usr/bin/clang++-22)
set(CMAKE_AR /usr/bin/llvm-ar-22)
set(CMAKE_RANLIB /usr/bin/llvm-ranlib-22)
# macOS 14 is the oldest that MLX runs on.
set(CMAKE_CXX_COMPILER_TARGET arm64-apple-macos14)
set(CMAKE_CXX_FLAGS_INIT "-stdlib++-isystem \"${CMAKE_OSX_SYSROOT}/usr/include/c++/v1\"")
set(CMAKE_EXE_LINKER_FLAGS_INIT -fuse-ld=lld)
set(CMAKE_MODULE_LINKER_FLAGS_INIT -fuse-ld=lld)

# Nothing is installed, but CMake insists on having one.
set(CMAKE_INSTALL_NAME_TOOL false)
# CMake clears this flag on a host that is no Mac, so it reads this file once more afterwards.
set(CMAKE_SHARED_LIBRARY_RUNTIME_C_FLAG -Wl,-rpath,)
set(CMAKE_USER_MAKE_RULES_OVERRIDE ${CMAKE_CURRENT_LIST_FILE})

set(CMAKE_FIND_ROOT_PATH ${bitsmith_macos}/libraries ${bitsmith_macos}/headers)
set(CMAKE_PREFIX_PATH /)
set(CMAKE_FIND_ROOT_PATH_MODE_PROGRAM NEVER)
set(CMAKE_FIND_ROOT_PATH_MODE_LIBRARY ONLY)
set(CMAKE_FIND_ROOT_PATH_MODE_INCLUDE ONLY)
set(ENV{PKG_CONFIG_LIBDIR} ${bitsmith_macos}/libraries/lib/pkgconfig:${bitsmith_macos}/headers/lib/pkgconfig)

set(Python_EXECUTABLE ${bitsmith_macos}/python/bin/python)
file(GLOB Python_INCLUDE_DIR ${bitsmith_macos}/libraries/include/python3*)
