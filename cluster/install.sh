#!/usr/bin/env bash
# Installs this checkout into its .venv, at the versions in constraints.txt. The Makefile and
# setup.sh call it. It does nothing if the installation is up to date.
# Usage: [PYTHON=interpreter] install.sh [EXTRA]
set -euo pipefail
cd -P "$(dirname "$0")/.."
extra=${1:-}
required_version=$(cat .python-version)

exit_with_error() { echo "error: $1" >&2; exit 2; }

# Runs the interpreter, because a pyenv shim is on PATH even if its version is not installed.
get_python_version() {
  "$1" -I -c 'import sys; print("%d.%d" % sys.version_info[:2])' 2>/dev/null || true
}

find_python() {
  local python=${PYTHON:-python$required_version} version
  version=$(get_python_version "$python")
  if [ "$version" = "$required_version" ]; then
    "$python" -I -c 'import sys; print(sys._base_executable)' # outside the .venv being replaced
  elif [ -n "${PYTHON:-}" ]; then
    exit_with_error "PYTHON=$PYTHON has version ${version:-unknown}, but Python $required_version is required."
  elif uv --version >/dev/null 2>&1; then
    uv python find --system "$required_version" 2>/dev/null ||
      { uv python install --no-bin "$required_version" >&2 && uv python find --system "$required_version"; }
  else
    # Outside the checkout, .python-version does not redirect a pyenv shim.
    version=$(cd / && get_python_version python3)
    exit_with_error "Python $required_version is required${version:+, and python3 is $version}. Install python$required_version, or install uv (https://docs.astral.sh/uv/), which downloads it, and run this again."
  fi
}

# pip's script holds the absolute path of its .venv, so a moved checkout fails the second test.
if [ "$(get_python_version .venv/bin/python)" != "$required_version" ] ||
  ! grep -qsF "$PWD/.venv/bin/python" .venv/bin/pip; then
  python=$(find_python)
  echo "Creating .venv with $python." >&2
  rm -rf .venv
  "$python" -I -m venv .venv
fi

checksum=$(cat pyproject.toml constraints.txt | cksum)
stamp=.venv/installed${extra:+-$extra}
[ "$checksum" != "$(cat "$stamp" 2>/dev/null)" ] || exit 0

# uv installs several times faster than pip, but does not read pip's configuration.
index_url=$(.venv/bin/pip config list | sed -n "s/^[^=]*\.index-url='\(.*\)'$/\1/p" | tail -n 1)
[ -z "$index_url" ] || export UV_DEFAULT_INDEX=${UV_DEFAULT_INDEX:-$index_url}
export UV_HTTP_TIMEOUT=${UV_HTTP_TIMEOUT:-300}
echo "Installing the dependencies into .venv." >&2
.venv/bin/pip install --quiet --disable-pip-version-check --constraint constraints.txt uv
# Python normally caches bytecode at the first import. With PYTHONDONTWRITEBYTECODE, every process
# would compile the libraries again, which can make Ray's startup time out.
.venv/bin/uv pip install --quiet --system-certs --python .venv/bin/python \
  ${PYTHONDONTWRITEBYTECODE:+--compile-bytecode} \
  --constraints constraints.txt --editable ".${extra:+[$extra]}"
echo "$checksum" | tee .venv/installed >"$stamp"
