# Sourced by the other scripts: moves to the repository's root and defines the set-up steps.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."

unset PYTHONDONTWRITEBYTECODE  # pip compiles nothing, so only the modules that are imported are, and those once

if command -v ccache >/dev/null || command -v apt-get >/dev/null; then
  export CMAKE_CXX_COMPILER_LAUNCHER=ccache CMAKE_CUDA_COMPILER_LAUNCHER=ccache
fi

# Installs those of the Debian or Ubuntu packages that are missing.
need_packages() {
  command -v apt-get >/dev/null || return 0
  local missing=() package sudo=()
  for package in "$@"; do
    [ "$(dpkg-query -W -f='${db:Status-Status}' "$package" 2>/dev/null)" = installed ] || missing+=("$package")
  done
  [ ${#missing[@]} -gt 0 ] || return 0
  [ "$(id -u)" = 0 ] || sudo=(sudo)
  echo "Installing ${missing[*]}" >&2
  "${sudo[@]}" apt-get update -qq
  "${sudo[@]}" env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends "${missing[@]}" >/dev/null
}

need_build_packages() {
  need_packages ccache g++ cmake ninja-build libboost-graph-dev libcli11-dev libfmt-dev libopenblas-dev \
    libsimdjson-dev libspdlog-dev nlohmann-json3-dev "$@"
}

need_chromium() {
  command -v chromium >/dev/null || command -v chromium-browser >/dev/null || need_packages chromium
}

# Builds build/graphopt. Arguments go to CMake.
build() {
  need_build_packages
  local generator=(-G Ninja)
  [ ! -f build/CMakeCache.txt ] || generator=()
  cmake -S . -B build "${generator[@]}" --log-level=WARNING "$@"
  cmake --build build --parallel "$(nproc)"
}

python_packages=(python3 python3-dev python3-venv libgomp1)

# Makes .venv, with the bridges, the frameworks and the linters.
python_environment() {
  need_packages "${python_packages[@]}"
  # The distribution's Python is built with a profile, and runs the tests faster than most that shadow it.
  local python=python3
  ! command -v apt-get >/dev/null || python=/usr/bin/python3
  [ -x .venv/bin/pip ] || $python -m venv .venv
  # An editable install records where each module is, so it is stale once one has moved.
  local wanted
  wanted=$(cat pyproject.toml && find tools/python -name '*.py' | LC_ALL=C sort)
  if [ "$wanted" != "$(cat .venv/installed.txt 2>/dev/null)" ]; then
    .venv/bin/pip install --quiet --no-compile --editable '.[dev]' --config-settings=wheel.cmake=false  # it uses build/graphopt
    echo "$wanted" >.venv/installed.txt
  fi
}
