"""Makes a socket ignore callers, whose kernels then try again."""

import socket
import sys

# IP_MINTTL and IPV6_MINHOPCOUNT, which Python does not name. Requiring the highest TTL drops ordinary packets.
_LEAST_HOPS_OPTION = {socket.AF_INET: (socket.IPPROTO_IP, 21), socket.AF_INET6: (socket.IPPROTO_IPV6, 73)}


def drop_packets(listener: socket.socket, drops: bool = True) -> None:
    if sys.platform == "linux":
        listener.setsockopt(*_LEAST_HOPS_OPTION[listener.family], 255 if drops else 0)
