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
# Compiles a copy of one of its files, with `old` replaced.
function(bitsmith_change_xgrammar name old new)
  set(original ${xgrammar_SOURCE_DIR}/cpp/${name})
  set(changed ${xgrammar_BINARY_DIR}/${name})
  file(READ ${original} text)
  string(FIND "${text}" "${old}" place)
  if(place EQUAL -1)
    message(FATAL_ERROR "XGrammar's ${name} lacks the text to change: ${old}")
  endif()
  string(REPLACE "${old}" "${new}" text "${text}")
  file(WRITE ${changed}.new "${text}")
  file(COPY_FILE ${changed}.new ${changed} ONLY_IF_DIFFERENT)
  list(TRANSFORM xgrammar_sources REPLACE ".*/cpp/${name}$" ${changed})
  set(xgrammar_sources ${xgrammar_sources} PARENT_SCOPE)
endfunction()
# Nothing stops a slow mask, so a hook that may throw is called for each byte that is tried.
set(advance "bool EarleyParser::Advance(const uint8_t ch, bool debug_print) {")
bitsmith_change_xgrammar(earley_parser.cc "${advance}" "void (*advance_hook)() = [] {};\n${advance} advance_hook();")
# Its quick way to count a string's characters works for any deterministic automaton, but is used only for a class of
# characters. These two let a Regex take it too, so that an escape can count as one character.
bitsmith_change_xgrammar(grammar_functor.cc "counted_repetition_ = counted;" [[
  counted_repetition_ = counted || ref_rule_body.type == GrammarBuilder::GrammarExprType::kRegex;
  if (counted_repetition_ && !counted) return builder_->AddRepeat(rule_id, lower, upper == -1 ? INT32_MAX : upper);]])
set(no_class "body.type != Grammar::Impl::GrammarExprType::kCharacterClass")
bitsmith_change_xgrammar(compiled_grammar.cc "${no_class}"
                         "(${no_class} && body.type != Grammar::Impl::GrammarExprType::kRegex)")

add_library(xgrammar STATIC EXCLUDE_FROM_ALL ${xgrammar_sources})
target_include_directories(xgrammar SYSTEM PUBLIC ${xgrammar_headers}
                           PRIVATE ${xgrammar_SOURCE_DIR}/cpp ${xgrammar_SOURCE_DIR}/3rdparty/picojson)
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
