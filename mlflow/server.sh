#!/usr/bin/env bash
# A team's tracking server: MLflow, with its own PostgreSQL and an artifact store, all in DIRECTORY.
# Usage: mlflow/server.sh DIRECTORY [OPTION ...]. The options go to `mlflow server` and take precedence,
# as in --port 5001 or --artifacts-destination s3://bucket/mlflow. Ctrl-C stops both servers.
set -euo pipefail
exit_with_error() { echo "error: $1" >&2; exit 2; }

[[ $# -gt 0 && $1 != -* ]] || exit_with_error "pass a directory on a local disk: $0 DIRECTORY [OPTION ...]"
[ "$(id -u)" != 0 ] || exit_with_error "PostgreSQL does not run as root. Run this as an ordinary user."
for bin_directory in /usr/lib/postgresql/*/bin; do PATH=$PATH:$bin_directory; done
command -v pg_ctl >/dev/null || exit_with_error "PostgreSQL is missing. Install it: apt install postgresql"
python -c 'import psycopg2' 2>/dev/null || exit_with_error "psycopg2 is missing: pip install '.[server]'"

mkdir -p "$1"
directory=$(cd "$1" && pwd)
shift
database=$directory/postgres
[ -f "$database/PG_VERSION" ] || initdb -D "$database" -U mlflow --auth=trust -E UTF8 >/dev/null

# PostgreSQL listens only on a socket in a private directory, so it needs no password.
socket_directory=$(mktemp -d)
pg_ctl start -s -D "$database" -l "$directory/postgres.log" -o "-h '' -k '$socket_directory'" ||
  exit_with_error "PostgreSQL did not start. Is a server already using $directory? See $directory/postgres.log."
stop_servers() {
  if [ -n "${server:-}" ]; then kill -TERM -- "-$server" 2>/dev/null && wait "$server" || true; fi
  pg_ctl stop -s -D "$database" -m fast
  rm -r "$socket_directory"
}
trap stop_servers EXIT
trap 'exit 130' INT TERM

export MLFLOW_DISABLE_TELEMETRY=true MLFLOW_MODEL_CATALOG_URI=""
export MLFLOW_SERVER_ENABLE_JOB_EXECUTION=false # it serves only GenAI features, and takes gigabytes
set -m # a separate process group, so that stop_servers also signals its workers
mlflow server --host 127.0.0.1 --port 5000 --workers 2 \
  --backend-store-uri "postgresql+psycopg2://mlflow@/postgres?host=$socket_directory" \
  --artifacts-destination "$directory/artifacts" "$@" </dev/null &
server=$!
set +m
wait "$server"
