"""Runs a command in a new network namespace, and records its connections and listening sockets.

The namespace has only loopback, so the kernel counts every attempt to reach another address.
Usage, under `unshare --net`: python -m tests.sweep.network_monitor RESULT.json COMMAND...
"""

import json
import socket
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil


def read_snmp_counters():
    lines = [line.split() for line in Path("/proc/net/snmp").read_text().splitlines()]
    counters = {
        names[0] + name: int(value)
        for names, values in zip(lines[::2], lines[1::2], strict=True)
        for name, value in zip(names[1:], values[1:], strict=True)
    }
    with suppress(FileNotFoundError):
        pairs = map(str.split, Path("/proc/net/snmp6").read_text().splitlines())
        counters |= {name: int(value) for name, value in pairs}
    return counters


def count_unroutable_packets():
    counters = read_snmp_counters()
    return counters["Ip:OutNoRoutes"] + counters.get("Ip6OutNoRoutes", 0)


if __name__ == "__main__":
    assert [name for _, name in socket.if_nameindex() if name.startswith(("eth", "en"))] == []
    with suppress(OSError):  # loopback is still down, so even it has no route
        socket.create_connection(("127.0.0.1", 9))
    control_count = count_unroutable_packets()
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)

    process, listening_addresses = subprocess.Popen(sys.argv[2:]), set()
    while process.poll() is None:
        for connection in psutil.net_connections():
            if connection.status == psutil.CONN_LISTEN or connection.type == socket.SOCK_DGRAM:
                listening_addresses.add(tuple(connection.laddr))
        time.sleep(0.5)
    observations = {
        "control": control_count,
        "unroutable": count_unroutable_packets() - control_count,
        # A DNS query to a local resolver would count here.
        "unanswered_datagrams": read_snmp_counters()["Udp:NoPorts"],
        "listening": sorted(listening_addresses),
    }
    Path(sys.argv[1]).write_text(json.dumps(observations))
    sys.exit(process.returncode)
