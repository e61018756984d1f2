# Defines the target xgrammar, from its makers' source package. src/grammar works around the faults of exactly this
# version, so a copy on the system will not do.
set(BITSMITH_XGRAMMAR_ARCHIVE "" CACHE FILEPATH "Another build folder's libxgrammar.a, to link instead of compiling one")

include(FetchContent)
set(xgrammar_folder 3a/2f/5bf8e8fa6619cff534932f79b0abc81a417d354bc5093252c1a6081d0a93)
# Its own CMakeLists.txt, which include/ lacks, would add Python bindings, -Werror and link-time optimization.
FetchContent_Declare(xgrammar
  URL https://files.pythonhosted.org/packages/${xgrammar_folder}/xgrammar-0.2.9.tar.gz
  URL_HASH SHA256=87b466bca2475e29bb0323abc62c6c33cbcbcff47e5fb800a3e2099ac9620b90
  SOURCE_SUBDIR include)
FetchContent_MakeAvailable(xgrammar)
set(xgrammar_headers ${xgrammar_SOURCE_DIR}/include ${xgrammar_SOURCE_DIR}/3rdparty/dlpack/include)

if(BITSMITH_XGRAMMAR_ARCHIVE)
  add_library(xgrammar STATIC IMPORTED)
  set_target_properties(xgrammar PROPERTIES IMPORTED_LOCATION ${BITSMITH_XGRAMMAR_ARCHIVE})
  target_include_directories(xgrammar INTERFACE ${xgrammar_headers})
  return()
endif()

file(GLOB_RECURSE xgrammar_sources ${xgrammar_SOURCE_DIR}/cpp/*.cc)
list(FILTER xgrammar_sources EXCLUDE REGEX /tvm_ffi/)
add_library(xgrammar STATIC EXCLUDE_FROM_ALL ${xgrammar_sources})
target_include_directories(xgrammar SYSTEM PUBLIC ${xgrammar_headers} PRIVATE ${xgrammar_SOURCE_DIR}/3rdparty/picojson)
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
