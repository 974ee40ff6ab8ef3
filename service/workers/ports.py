"""Leaves a listening socket without resetting the callers in its backlog, which may have sent a request."""

import contextlib
import socket
import sys

# IP_MINTTL and IPV6_MINHOPCOUNT, which Python does not name. Requiring the highest TTL drops ordinary packets.
_LEAST_HOPS_OPTION = {socket.AF_INET: (socket.IPPROTO_IP, 21), socket.AF_INET6: (socket.IPPROTO_IPV6, 73)}


def close_port(descriptor: int, is_last: bool) -> list[socket.socket]:
    """Closes the descriptor, and returns the backlog. `is_last` says that no other process will accept again."""
    waiting = []
    with socket.socket(fileno=descriptor) as listener, contextlib.suppress(OSError):
        listener.setblocking(False)
        # Or a caller could connect after the last accept. It tries again, and is then refused.
        if is_last:
            _drop_packets(listener, True)
        while True:
            waiting.append(listener.accept()[0])
            # One that was connecting at that moment has inherited it.
            _drop_packets(waiting[-1], False)
    return waiting


def _drop_packets(own: socket.socket, drops: bool) -> None:
    if sys.platform == "linux":
        own.setsockopt(*_LEAST_HOPS_OPTION[own.family], 255 if drops else 0)
