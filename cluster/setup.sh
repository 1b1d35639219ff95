#!/usr/bin/env bash
# Sets up one node; `ray up` runs it. Usage: setup.sh [NAME=VALUE ...]
#   PYTHON  the Python 3.14 interpreter (default: python3.14)
#   VENV    an environment that already has the dependencies; nothing is then installed
# Every NAME=VALUE is exported to Ray and the driver. They are written to a file: pass no secrets.
set -euo pipefail
checkout=$(cd "$(dirname "$0")/.." && pwd)
for setting in "$@"; do export "${setting?}"; done

if [ -z "${VENV:-}" ]; then
  VENV=$checkout/.venv
  bash "$checkout/cluster/install.sh" cluster
fi

required_version=$(cat "$checkout/.python-version")
version=$("$VENV/bin/python" -I -c 'import sys; print("%d.%d" % sys.version_info[:2])')
if [ "$version" != "$required_version" ]; then
  echo "error: VENV=$VENV on $(uname -n) has Python $version, but Python $required_version is required." >&2
  exit 2
fi

# Replace env.sh atomically, because on-premises nodes may share their home directory.
temporary_file=$(mktemp "$checkout/env.XXXXXX")
{
  printf 'export PATH=%q:"$PATH"\n' "$checkout/cluster/bin:$VENV/bin"
  # By default, Ray rejects a node whose Python has another patch version than the head's.
  echo 'export RAY_DEFAULT_PYTHON_VERSION_MATCH_LEVEL=minor'
  # `ray start` sends one usage report even with --disable-usage-stats, so send it to loopback.
  printf 'export %q\n' "PYTHONPATH=$checkout" RAY_USAGE_STATS_REPORT_URL=http://127.0.0.1:9 "$@"
} >"$temporary_file"
mv "$temporary_file" "$checkout/env.sh"

# Ray runs every command, including `ray stop`, in a shell that reads ~/.bashrc.
line=$(printf '[ ! -f %q ] || . %q' "$checkout/env.sh" "$checkout/env.sh")
grep -qsxF "$line" ~/.bashrc || printf '\n%s\n' "$line" >>~/.bashrc
