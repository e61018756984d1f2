# shellcheck shell=bash
# Shared by the scripts beside it, which source it. Written for bash 3.2, as macOS has it.

set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."

say() { printf '==> %s\n' "$*" >&2; }

die() {
  printf 'error: %s\n' "$*" >&2
  exit 1
}

have() { command -v "$1" >/dev/null 2>&1; }

# On Apple silicon, Homebrew's installer leaves it to the user to put it on the path.
if ! have brew && [ -x /opt/homebrew/bin/brew ]; then PATH=/opt/homebrew/bin:$PATH; fi

cores() { nproc 2>/dev/null || getconf _NPROCESSORS_ONLN; }

# The packages of a group. Of "a|b" either will do, and the first is installed.
apt_packages() {
  case $1 in
    build)
      echo g++ cmake ninja-build 'pkg-config|pkgconf' ca-certificates nlohmann-json3-dev libcli11-dev libfmt-dev \
        'libboost-dev|libboost1.81-dev' 'libcurl4-openssl-dev|libcurl4-gnutls-dev' libssl-dev libpcre2-dev \
        libutf8proc-dev libedit-dev zlib1g-dev libsimdjson-dev libzip-dev libprotozero-dev libyaml-cpp-dev
      ;;
    test) echo libgtest-dev libgmock-dev python3-venv python3-dev git 'libopenblas0-pthread|libopenblas0-serial' ;;
    check)
      echo clang-22 clang-format-22 clang-tidy-22 libclang-rt-22-dev libc++-22-dev lld-22 llvm-22 \
        shellcheck qemu-user g++-aarch64-linux-gnu googletest
      ;;
  esac
}

brew_packages() {
  case $1 in
    build)
      echo cmake ninja pkgconf nlohmann-json cli11 fmt boost openssl@3 pcre2 utf8proc libedit simdjson libzip \
        protozero yaml-cpp
      ;;
    python) echo python@3.12 ;;
    test) echo googletest python@3.12 ;;
    check) die "scripts/check needs Debian's packages; on macOS run scripts/test" ;;
  esac
}

apt_has() {
  local name
  for name in ${1//|/ }; do
    case $(dpkg-query -W -f '${db:Status-Status} ' "$name" 2>/dev/null) in
      installed* | *' installed'*) return 0 ;;
    esac
  done
  return 1
}

apt_install() {
  local apt=(env DEBIAN_FRONTEND=noninteractive apt-get -qq -o DPkg::Lock::Timeout=300 -o Acquire::Retries=5)
  if [ "$(id -u)" != 0 ]; then
    have sudo || die "packages are missing; as root, run: apt-get install $*"
    apt=(sudo "${apt[@]}")
  fi
  # One unrelated source that is out of order should not stop the installation.
  "${apt[@]}" update >&2 || say "Some package lists could not be updated"
  "${apt[@]}" install -y --no-install-recommends "$@" >/dev/null || die "apt could not install: $*"
}

# Installs what is missing of these groups: build, python, test, check.
install_packages() {
  local group package missing=()
  if have apt-get && have dpkg-query; then
    for group in "$@"; do
      for package in $(apt_packages "$group"); do apt_has "$package" || missing+=("${package%%|*}"); done
    done
    [ ${#missing[@]} = 0 ] || { say "Installing ${missing[*]}" && apt_install "${missing[@]}"; }
  elif have brew; then
    local prefix packages
    prefix=$(brew --prefix)
    for group in "$@"; do
      packages=$(brew_packages "$group")
      for package in $packages; do [ -e "$prefix/opt/$package" ] || missing+=("$package"); done
    done
    [ ${#missing[@]} = 0 ] || { say "Installing ${missing[*]}" && brew install "${missing[@]}" >&2; }
  elif [ "$(uname)" = Darwin ]; then
    die "Homebrew is needed to install the libraries; see https://brew.sh"
  else
    say "There is no apt or Homebrew here. If the build fails, install what Debian calls: $(apt_packages build)"
  fi
}

# conda_install FOLDER [OPTION...] PACKAGE...: for what Debian does not package.
conda_install() {
  have micromamba || die "this needs micromamba, which Debian does not package; see https://mamba.readthedocs.io"
  rm -rf "$1"
  micromamba create --yes --quiet --override-channels --channel conda-forge --prefix "$@" >&2
}

# locked FOLDER COMMAND...: .ci/run's two series of stages both use build/, and must take turns. macOS has no flock.
locked() {
  mkdir -p "$1"
  if have flock; then flock "$@"; else "${@:2}"; fi
}

# configure FOLDER [CMAKE_OPTION...]. A new folder compiles each module as one file, which takes a third of the time.
configure() {
  local folder=$1
  shift
  if [ ! -f "$folder/CMakeCache.txt" ]; then
    set -- -G Ninja -DCMAKE_UNITY_BUILD=ON -DCMAKE_UNITY_BUILD_BATCH_SIZE=0 "$@"
  elif [ $# = 0 ] && [ -f "$folder/cmake_install.cmake" ]; then
    return
  fi
  locked "$folder" cmake -B "$folder" --log-level=WARNING "$@" >/dev/null
}

# compile FOLDER [TARGET...]
compile() {
  local folder=$1
  shift
  locked "$folder" cmake --build "$folder" --parallel "${CMAKE_BUILD_PARALLEL_LEVEL:-$(cores)}" \
    --target "${@:-all}" -- -k 0 >&2
}

find_python() {
  local python
  for python in ${PYTHON:-python3 python3.12 python3.13 python3.11 /usr/bin/python3}; do
    if "$python" -c 'import ensurepip, sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null; then
      echo "$python"
      return
    fi
  done
  die "the tests need Python 3.11 or later with venv; install it, or name it in PYTHON"
}

# Makes .venv match tests/requirements.txt.
install_python_packages() {
  if cmp -s tests/requirements.txt .venv/requirements.txt && .venv/bin/python -c '' 2>/dev/null; then return; fi
  say "Installing the libraries that the tests compare with into .venv"
  local python
  python=$(find_python)
  .venv/bin/python -m pip --version >/dev/null 2>&1 || "$python" -m venv --clear .venv
  # uv unpacks these 6 GB in half of pip's time.
  .venv/bin/python -m pip install --quiet uv==0.13.15
  local install=(.venv/bin/uv pip install --quiet --python .venv/bin/python --requirement tests/requirements.txt)
  # A download can break half way.
  "${install[@]}" || "${install[@]}"
  cp tests/requirements.txt .venv/requirements.txt
}

mlx_version() { sed -n 's/^dependencies = \["mlx==\(.*\)"\]$/\1/p' plugin/pyproject.toml; }

# install_mlx PACKAGE [PIP_OPTION...]: puts one of MLX's libraries, with its headers, in build-tools/PACKAGE/mlx.
install_mlx() {
  local folder=build-tools/$1 wanted
  wanted="$1==$(mlx_version)"
  [ "$wanted ${*:2}" != "$(cat "$folder/recipe" 2>/dev/null)" ] || return 0
  say "Installing $wanted into $folder"
  rm -rf "$folder"
  "$(find_python)" -m pip install --quiet --disable-pip-version-check --target "$folder" "${@:2}" "$wanted" >&2 || return 1
  echo "$wanted ${*:2}" >"$folder/recipe"
}
