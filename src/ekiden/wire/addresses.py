"""Addresses as text, and listening sockets."""

import ipaddress
import socket

from ekiden.errors import EkidenError


def join(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def split(address: str) -> tuple[str, int]:
    host, _, port = address.rpartition(":")
    return host.strip("[]"), int(port)


def listen(host: str) -> socket.socket:
    """Listen on a port of the system's choosing."""
    try:
        family = socket.getaddrinfo(host or None, 0, flags=socket.AI_PASSIVE)[0][0]
        return socket.create_server((host, 0), family=family, backlog=256)
    except OSError as error:
        raise EkidenError(f"Cannot listen on {host}: {error.strerror}.") from None


def is_wildcard(host: str) -> bool:
    try:
        return ipaddress.ip_address(host or "0.0.0.0").is_unspecified
    except ValueError:
        return False


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def from_this_host(host: str) -> str:
    """The name by which a process on this host reaches a socket bound to `host`."""
    if not is_wildcard(host):
        return host
    return "::1" if ":" in host else "127.0.0.1"
