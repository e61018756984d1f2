# A project of its own, which compiles the parsers and none of the kernels. scripts/fuzz builds and runs it.
cmake_minimum_required(VERSION 3.24)
project(bitsmith_fuzz VERSION 0 LANGUAGES CXX)

set(BITSMITH_SANITIZE address,undefined)
include(../cmake/Compiler.cmake)
include(../cmake/Dependencies.cmake)
include(../cmake/Modules.cmake)
add_compile_options(-fsanitize=fuzzer-no-link -D_GLIBCXX_ASSERTIONS -ffunction-sections)
# Dropping unused functions lets one file of a module be linked without the rest.
add_link_options(-fsanitize=fuzzer LINKER:--gc-sections,-z,start-stop-gc)

bitsmith_module(base LIBRARIES fmt::fmt nlohmann_json::nlohmann_json OpenSSL::Crypto Threads::Threads)
bitsmith_module(format IMPORTS base LIBRARIES PkgConfig::libzip)
bitsmith_module(text IMPORTS base LIBRARIES PkgConfig::pcre2 PkgConfig::utf8proc simdjson::simdjson protozero::headers)
file(GLOB model_sources ../src/blocks/*.cpp ../src/families/*.cpp ../src/backend/kv_cache.cpp)
add_library(bitsmith_settings STATIC ${model_sources} ../src/recipe/recipe.cpp
                                     ../src/quant/quantizer.cpp)
target_link_libraries(bitsmith_settings PUBLIC bitsmith_format)

function(bitsmith_fuzzer name module)
  add_executable(fuzz_${name} ${name}.cpp)
  target_link_libraries(fuzz_${name} PRIVATE bitsmith_${module})
endfunction()

bitsmith_fuzzer(safetensors format)
bitsmith_fuzzer(gguf format)
bitsmith_fuzzer(torch_pickle format)
bitsmith_fuzzer(torch_file format)
bitsmith_fuzzer(config settings)
bitsmith_fuzzer(recipe settings)
bitsmith_fuzzer(tokenizer text)
bitsmith_fuzzer(template text)
bitsmith_fuzzer(tool_calls text)
