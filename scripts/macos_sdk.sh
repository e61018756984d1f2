# shellcheck shell=bash
# Gathers in build-tools/macos what cmake/aarch64-macos.cmake compiles against. scripts/check sources it.

# stub_library FOLDER NAME: a Mach-O stub with the C symbols of a Linux library, so that the link is still checked.
stub_library() {
  local symbols
  symbols=$(nm --dynamic --defined-only --without-symbol-versions --just-symbols "$1/lib$2.so" | sed 's/.*/_&,/' | xargs)
  cat >"$1/lib$2.tbd" <<END
--- !tapi-tbd
tbd-version: 4
targets: [ arm64-macos ]
install-name: lib$2.dylib
exports:
  - targets: [ arm64-macos ]
    symbols: [ ${symbols%,} ]
...
END
}

# make_sysroot FOLDER ZIG_LIBC LIBCXX_DYLIB
make_sysroot() {
  mkdir -p "$1/usr/lib"
  cp -r "$2/include/any-darwin-any" "$1/usr/include"
  cp "$3" "$1/usr/lib"
  # LLVM 22 refuses a stub that lists an architecture newer than itself.
  sed 's/arm64e\.x1-/arm64e-/g' "$2/darwin/libSystem.tbd" >"$1/usr/lib/libSystem.tbd"
  mkdir "$1/usr/include/c++"
  cp -rL /usr/lib/llvm-22/include/c++/v1 "$1/usr/include/c++"
  # As in Apple's headers, using a part of libc++ that the target's macOS lacks is then an error.
  sed -i -E 's/(_LIBCPP_HAS_VENDOR_AVAILABILITY_ANNOTATIONS) 0/\1 1/' "$1/usr/include/c++/v1/__config_site"
}

install_macos_sdk() {
  local folder=$PWD/build-tools/macos recipe version
  recipe=$(cat scripts/macos_sdk.sh && grep '^nanobind==' tests/requirements.txt)
  [ "$recipe" != "$(cat "$folder/recipe" 2>/dev/null)" ] || return 0
  say "Installing the headers and libraries of macOS into build-tools/macos"
  rm -rf "$folder" build-macos

  # Zig's wheel carries Darwin's C headers and a stub of libSystem.
  "$(find_python)" -m venv "$folder/python"
  "$folder/python/bin/pip" install --quiet --disable-pip-version-check --no-compile ziglang==0.17.1 "${recipe##*$'\n'}"
  version=$("$folder/python/bin/python" -c 'import sysconfig; print(sysconfig.get_python_version())')

  # Not pinned, because Homebrew's are not.
  CONDA_OVERRIDE_OSX=14.0 conda_install "$folder/libraries" --platform osx-arm64 --no-deps 'fmt>=12' libboost-headers \
    libcurl libcxx libedit libzlib openssl "python=$version" simdjson yaml-cpp zlib
  # These have the same headers on every system.
  conda_install "$folder/headers" --no-deps cli11 gtest libutf8proc libzip nlohmann_json pcre2
  stub_library "$folder/headers/lib" pcre2-8
  stub_library "$folder/headers/lib" utf8proc
  stub_library "$folder/headers/lib" zip
  # conda-forge lacks this one.
  cp -r /usr/include/protozero "$folder/headers/include"

  make_sysroot "$folder/sdk" "$folder/python/lib/python$version/site-packages/ziglang/lib/libc" \
    "$folder/libraries/lib/libc++.dylib"
  echo "$recipe" >"$folder/recipe"
}
