# Finds the system libraries. All that are missing are named at once, with the command that installs them.

macro(bitsmith_require found debian homebrew)
  if(NOT ${found})
    string(APPEND missing_debian " ${debian}")
    string(APPEND missing_homebrew " ${homebrew}")
  endif()
endmacro()

# Each of these three takes the names of Debian's and of Homebrew's package last.
macro(bitsmith_find_package name)
  find_package(${name} QUIET)
  bitsmith_require(${name}_FOUND ${ARGN})
endmacro()

# Defines NAME::headers. Some distributions ship these libraries without CMake files.
macro(bitsmith_find_headers name header)
  find_path(${name}_INCLUDE_DIR ${header})
  bitsmith_require(${name}_INCLUDE_DIR ${ARGN})
  add_library(${name}::headers INTERFACE IMPORTED)
  target_include_directories(${name}::headers INTERFACE ${${name}_INCLUDE_DIR})
endmacro()

# Defines PkgConfig::NAME.
macro(bitsmith_find_module name module)
  if(PkgConfig_FOUND)
    pkg_check_modules(${name} QUIET IMPORTED_TARGET ${module})
  endif()
  bitsmith_require(${name}_FOUND ${ARGN})
endmacro()

# Homebrew does not link these into its prefix. curl and zlib come with macOS.
if(CMAKE_HOST_APPLE)
  foreach(prefix $ENV{HOMEBREW_PREFIX} /opt/homebrew /usr/local)
    list(APPEND CMAKE_PREFIX_PATH ${prefix} ${prefix}/opt/openssl@3 ${prefix}/opt/libedit)
  endforeach()
endif()

find_package(Threads REQUIRED)
bitsmith_find_package(fmt libfmt-dev fmt)
bitsmith_find_package(nlohmann_json nlohmann-json3-dev nlohmann-json)
bitsmith_find_package(CLI11 libcli11-dev cli11)
bitsmith_find_package(CURL libcurl4-openssl-dev curl)
bitsmith_find_package(OpenSSL libssl-dev openssl@3)
bitsmith_find_package(ZLIB zlib1g-dev zlib)
bitsmith_find_package(simdjson libsimdjson-dev simdjson)
bitsmith_find_package(PkgConfig pkg-config pkgconf)
bitsmith_find_headers(Boost boost/beast.hpp libboost-dev boost)
bitsmith_find_headers(protozero protozero/pbf_reader.hpp libprotozero-dev protozero)
bitsmith_find_module(pcre2 libpcre2-8 libpcre2-dev pcre2)
bitsmith_find_module(utf8proc libutf8proc libutf8proc-dev utf8proc)
bitsmith_find_module(editline libedit libedit-dev libedit)
bitsmith_find_module(libzip libzip libzip-dev libzip)
# Its CMake target has another name in 0.8 than in 0.7.
bitsmith_find_module(yaml yaml-cpp libyaml-cpp-dev yaml-cpp)

if(BITSMITH_PYTHON)
  find_package(Python 3.10 QUIET COMPONENTS Interpreter Development.Module)
  bitsmith_require(Python_FOUND python3-dev python)
endif()

if(missing_debian)
  message(FATAL_ERROR "bitsmith needs system libraries that are not installed. Install them, then try again:\n"
                      "  Debian, Ubuntu:  sudo apt-get install${missing_debian}\n"
                      "  macOS:           brew install${missing_homebrew}\n")
endif()
