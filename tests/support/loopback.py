"""`python -m tests.support.loopback COMMAND`, in a new network namespace: starts its loopback."""

import fcntl
import os
import socket
import struct
import sys
from pathlib import Path

SET_FLAGS, UP_AND_RUNNING = 0x8914, 0x41


def assert_isolated():
    """Some kernels put idle tunnels into every namespace, so it goes by the routes."""
    assert len(Path("/proc/net/route").read_text().splitlines()) <= 1, "use make test-ray"
    routes = Path("/proc/net/ipv6_route")
    assert not routes.exists() or all(r.endswith(" lo") for r in routes.read_text().splitlines())


def attempts_to_leave():
    """Packets that had no route, and datagrams that nobody here listens for, such as DNS."""
    rows = [line.split() for line in Path("/proc/net/snmp").read_text().splitlines()]
    counts = {
        names[0] + n: v
        for names, values in zip(rows[::2], rows[1::2], strict=True)
        for n, v in zip(names, values, strict=False)
    }
    return int(counts["Ip:OutNoRoutes"]) + int(counts["Udp:NoPorts"])


if __name__ == "__main__":
    assert_isolated()
    with socket.socket() as any_socket:
        fcntl.ioctl(any_socket, SET_FLAGS, struct.pack("16sh22x", b"lo", UP_AND_RUNNING))
    os.execvp(sys.argv[1], sys.argv[1:])
