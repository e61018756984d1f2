# Defines the target xgrammar: the system's library if there is one (Homebrew has it, Debian does not), else one built
# from its makers' source package.
find_path(XGRAMMAR_INCLUDE_DIR xgrammar/compiler.h)
find_path(DLPACK_INCLUDE_DIR dlpack/dlpack.h)
find_library(XGRAMMAR_LIBRARY xgrammar)
if(XGRAMMAR_INCLUDE_DIR AND DLPACK_INCLUDE_DIR AND XGRAMMAR_LIBRARY)
  # It installs no version number, so an argument that src/grammar needs stands for one.
  file(STRINGS ${XGRAMMAR_INCLUDE_DIR}/xgrammar/compiler.h xgrammar_is_recent REGEX enable_dynamic_compilation)
endif()
if(xgrammar_is_recent)
  add_library(xgrammar UNKNOWN IMPORTED)
  set_target_properties(xgrammar PROPERTIES IMPORTED_LOCATION ${XGRAMMAR_LIBRARY})
  target_include_directories(xgrammar INTERFACE ${XGRAMMAR_INCLUDE_DIR} ${DLPACK_INCLUDE_DIR})
  return()
endif()

include(FetchContent)
set(xgrammar_folder 3a/2f/5bf8e8fa6619cff534932f79b0abc81a417d354bc5093252c1a6081d0a93)
# Its own CMakeLists.txt, which include/ lacks, would add Python bindings, -Werror and link-time optimization.
FetchContent_Declare(xgrammar
  URL https://files.pythonhosted.org/packages/${xgrammar_folder}/xgrammar-0.2.9.tar.gz
  URL_HASH SHA256=87b466bca2475e29bb0323abc62c6c33cbcbcff47e5fb800a3e2099ac9620b90
  SOURCE_SUBDIR include)
FetchContent_MakeAvailable(xgrammar)

file(GLOB_RECURSE xgrammar_sources ${xgrammar_SOURCE_DIR}/cpp/*.cc)
list(FILTER xgrammar_sources EXCLUDE REGEX /tvm_ffi/)
add_library(xgrammar STATIC EXCLUDE_FROM_ALL ${xgrammar_sources})
target_include_directories(xgrammar SYSTEM PUBLIC ${xgrammar_SOURCE_DIR}/include
                                                  ${xgrammar_SOURCE_DIR}/3rdparty/dlpack/include
                                           PRIVATE ${xgrammar_SOURCE_DIR}/3rdparty/picojson)
target_compile_definitions(xgrammar PRIVATE XGRAMMAR_ENABLE_CPPTRACE=0 XGRAMMAR_ENABLE_INTERNAL_CHECK=0)
target_compile_options(xgrammar PRIVATE -w)
# Checking its own memory would only slow the build. TSan must see its atomics, so that one stays.
if(BITSMITH_SANITIZE MATCHES "address|undefined")
  target_compile_options(xgrammar PRIVATE -fno-sanitize=address,undefined -g0)
endif()
# One unit compiles in a fraction of the time, and clang-tidy never sees it.
set_target_properties(xgrammar PROPERTIES CXX_STANDARD 17 UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0
                                          EXPORT_COMPILE_COMMANDS OFF)
# It repeats a name from another file.
set_source_files_properties(${xgrammar_SOURCE_DIR}/cpp/converter_ext/minimax_m3.cc
                            PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
