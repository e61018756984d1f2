# The kernel tests on processors that this machine is not. The Arm build is a project of its own because it must do
# without the system's compiled libraries: it takes only headers, and GoogleTest as source.
cmake_minimum_required(VERSION 3.24)
project(bitsmith_emulated LANGUAGES CXX)

set(BITSMITH_NATIVE_TESTS "" CACHE PATH "The folder with the x86-64 test programs")
set(BITSMITH_GOOGLETEST /usr/src/googletest CACHE PATH "GoogleTest's sources")
cmake_path(GET CMAKE_CURRENT_SOURCE_DIR PARENT_PATH tests)

include(../../cmake/Compiler.cmake)
include(../../cmake/Modules.cmake)
find_package(Threads REQUIRED)
add_compile_definitions(FMT_HEADER_ONLY)

bitsmith_module(base LIBRARIES Threads::Threads)
bitsmith_module(format IMPORTS base)
bitsmith_module(backend IMPORTS format LIBRARIES ${CMAKE_DL_LIBS})
bitsmith_module(quant IMPORTS backend)
# No kernel needs these, and they need OpenSSL or are slow to compile.
set(unused base/sha256.cpp base/json.cpp format/safetensors.cpp format/shard_set.cpp format/shard_writer.cpp
           format/torch_file.cpp format/torch_pickle.cpp format/zip_archive.cpp)
list(TRANSFORM unused PREPEND ${BITSMITH_SOURCE_DIR}/)
set_source_files_properties(${unused} PROPERTIES HEADER_FILE_ONLY ON)

set(gtest ${BITSMITH_GOOGLETEST}/googletest)
set(gmock ${BITSMITH_GOOGLETEST}/googlemock)
add_library(test_support STATIC ${gtest}/src/gtest-all.cc ${gmock}/src/gmock-all.cc ${gmock}/src/gmock_main.cc)
target_include_directories(test_support SYSTEM PUBLIC ${gtest}/include ${gmock}/include PRIVATE ${gtest} ${gmock})
target_include_directories(test_support PUBLIC ${tests})
target_compile_options(test_support PUBLIC -O0)

enable_testing()
foreach(module backend quant)
  file(GLOB_RECURSE sources CONFIGURE_DEPENDS ${tests}/${module}/*.cpp)
  add_executable(test_${module} ${sources})
  target_link_libraries(test_${module} PRIVATE test_support bitsmith_${module})
  add_test(NAME ${module}_neoverse_n1 COMMAND test_${module} --gtest_brief=1)
  add_test(NAME ${module}_haswell
           COMMAND qemu-x86_64 -cpu Haswell ${BITSMITH_NATIVE_TESTS}/test_${module} --gtest_brief=1)
endforeach()
add_test(NAME backend_i8mm COMMAND qemu-aarch64 -cpu max,sve=off -L /usr/aarch64-linux-gnu $<TARGET_FILE:test_backend>
                                   --gtest_brief=1 --gtest_filter=*i8mm)
set_tests_properties(backend_i8mm PROPERTIES FAIL_REGULAR_EXPRESSION "SKIPPED;[^0-9]0 tests")
