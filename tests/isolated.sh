#!/usr/bin/env bash
# Runs a command with loopback as its only network, and kills any process that it leaves running.
# Some tests start an unpatched Ray cluster, which would query the cloud metadata addresses.
set -eu
export HF_HUB_OFFLINE=1
namespaces=(unshare --net --pid --mount-proc --fork --kill-child)
[ "$(id -u)" = 0 ] || namespaces+=(--map-current-user --keep-caps)

if "${namespaces[@]}" ip link set lo up 2>/dev/null; then
  exec "${namespaces[@]}" bash -c 'ip link set lo up; TRIDENT_TESTS_ISOLATED=1 "$@"; exit $?' - "$@"
fi
echo "Cannot create a network namespace, so the tests that need one are skipped." >&2
exec "$@"
