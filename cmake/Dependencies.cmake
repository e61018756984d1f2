# Finds the system libraries. All that are missing are named at once, with the command that installs them.

macro(bitsmith_require found debian homebrew)
  if(NOT ${found})
    string(APPEND missing_debian " ${debian}")
    string(APPEND missing_homebrew " ${homebrew}")
  endif()
endmacro()

# Homebrew does not link these into its prefix. curl and zlib come with macOS.
if(CMAKE_HOST_APPLE)
  foreach(prefix $ENV{HOMEBREW_PREFIX} /opt/homebrew /usr/local)
    list(APPEND CMAKE_PREFIX_PATH ${prefix} ${prefix}/opt/openssl@3 ${prefix}/opt/libedit)
  endforeach()
endif()

find_package(Threads REQUIRED)
find_package(fmt QUIET)
bitsmith_require(fmt_FOUND libfmt-dev fmt)
find_package(nlohmann_json QUIET)
bitsmith_require(nlohmann_json_FOUND nlohmann-json3-dev nlohmann-json)
find_package(CLI11 QUIET)
bitsmith_require(CLI11_FOUND libcli11-dev cli11)
# Only Boost's headers are used, and some distributions ship them without CMake files.
find_path(Boost_INCLUDE_DIR boost/beast.hpp)
bitsmith_require(Boost_INCLUDE_DIR libboost-dev boost)
add_library(Boost::headers INTERFACE IMPORTED)
target_include_directories(Boost::headers INTERFACE ${Boost_INCLUDE_DIR})
find_package(CURL QUIET)
bitsmith_require(CURL_FOUND libcurl4-openssl-dev curl)
find_package(OpenSSL QUIET)
bitsmith_require(OPENSSL_FOUND libssl-dev openssl@3)

find_package(ZLIB QUIET)
bitsmith_require(ZLIB_FOUND zlib1g-dev zlib)
find_package(simdjson QUIET)
bitsmith_require(simdjson_FOUND libsimdjson-dev simdjson)

find_package(PkgConfig QUIET)
bitsmith_require(PKG_CONFIG_FOUND pkg-config pkgconf)
if(PKG_CONFIG_FOUND)
  pkg_check_modules(pcre2 QUIET IMPORTED_TARGET libpcre2-8)
  pkg_check_modules(utf8proc QUIET IMPORTED_TARGET libutf8proc)
  pkg_check_modules(editline QUIET IMPORTED_TARGET libedit)
endif()
bitsmith_require(pcre2_FOUND libpcre2-dev pcre2)
bitsmith_require(utf8proc_FOUND libutf8proc-dev utf8proc)
bitsmith_require(editline_FOUND libedit-dev libedit)

if(BITSMITH_PYTHON)
  find_package(Python 3.10 QUIET COMPONENTS Interpreter Development.Module)
  bitsmith_require(Python_FOUND python3-dev python)
endif()

if(missing_debian)
  message(FATAL_ERROR "bitsmith needs system libraries that are not installed. Install them, then try again:\n"
                      "  Debian, Ubuntu:  sudo apt-get install${missing_debian}\n"
                      "  macOS:           brew install${missing_homebrew}\n")
endif()
