cmake_minimum_required(VERSION 3.24)
project(bitsmith VERSION 0.1.0 LANGUAGES CXX)

option(BITSMITH_TESTS "Build the tests" OFF)
option(BITSMITH_PYTHON "Build the Python package, in python/ under the build folder" OFF)
option(BITSMITH_WERROR "Treat warnings as errors" OFF)
set(BITSMITH_SANITIZE "" CACHE STRING "Sanitizers, such as address,undefined or thread")

include(cmake/Compiler.cmake)
include(cmake/Dependencies.cmake)
include(cmake/XGrammar.cmake)
include(cmake/Modules.cmake)

# A module may include only what it imports here, and what those import.
bitsmith_module(base LIBRARIES fmt::fmt nlohmann_json::nlohmann_json OpenSSL::Crypto Threads::Threads)
bitsmith_module(format IMPORTS base LIBRARIES PkgConfig::libzip)
bitsmith_module(text IMPORTS base LIBRARIES PkgConfig::pcre2 PkgConfig::utf8proc simdjson::simdjson protozero::headers)
bitsmith_module(grammar IMPORTS text LIBRARIES xgrammar)
bitsmith_module(hub IMPORTS format LIBRARIES CURL::libcurl)
bitsmith_module(backend IMPORTS format LIBRARIES ${CMAKE_DL_LIBS})
bitsmith_module(store IMPORTS format)
bitsmith_module(chart IMPORTS base)
bitsmith_module(quant IMPORTS backend)
bitsmith_module(blocks IMPORTS backend)
bitsmith_module(families IMPORTS blocks)
bitsmith_module(model IMPORTS families store)
bitsmith_module(engine IMPORTS model grammar)
bitsmith_module(corpus IMPORTS engine LIBRARIES ZLIB::ZLIB)
bitsmith_module(eval IMPORTS corpus chart LIBRARIES Boost::headers)
bitsmith_module(calibrate IMPORTS corpus quant)
bitsmith_module(recipe IMPORTS model quant)
bitsmith_module(checkpoint IMPORTS recipe text)
bitsmith_module(adapter IMPORTS checkpoint)
bitsmith_module(synth IMPORTS checkpoint)
bitsmith_module(report IMPORTS checkpoint LIBRARIES PkgConfig::yaml)
bitsmith_module(plan IMPORTS calibrate eval recipe)
bitsmith_module(job IMPORTS plan report synth hub adapter)
bitsmith_module(server IMPORTS engine LIBRARIES Boost::headers)
bitsmith_module(cli IMPORTS job server LIBRARIES CLI11::CLI11 PkgConfig::editline)

bitsmith_embed_text(bitsmith_corpus kArrowRowsScript corpus/arrow_rows.py)

# At -O2, GCC leaves the plain loops of a Cholesky factor and of number formats scalar.
if(NOT BITSMITH_SANITIZE)
  target_compile_options(bitsmith_format PRIVATE -ftree-vectorize)
  target_compile_options(bitsmith_quant PRIVATE -ftree-vectorize)
endif()

# Boost 1.74 fails to see that libc++ has it, and falls back on a trait that C++20 removed.
target_compile_definitions(bitsmith_server PRIVATE BOOST_ASIO_HAS_STD_INVOKE_RESULT)

add_executable(bitsmith src/main.cpp)
# Commands register themselves, so nothing refers to their object files.
target_link_libraries(bitsmith PRIVATE "$<LINK_LIBRARY:WHOLE_ARCHIVE,bitsmith_cli>")
install(TARGETS bitsmith)

foreach(name bandwidth decode_kernels products scaling)
  add_executable(bench_${name} EXCLUDE_FROM_ALL bench/${name}.cpp)
  target_link_libraries(bench_${name} PRIVATE bitsmith_job)
endforeach()
target_compile_options(bench_bandwidth PRIVATE -O3 $<$<STREQUAL:${CMAKE_SYSTEM_PROCESSOR},x86_64>:-march=native>)

if(BITSMITH_PYTHON)
  add_subdirectory(python)
endif()
if(BITSMITH_TESTS)
  enable_testing()
  add_subdirectory(tests)
endif()
