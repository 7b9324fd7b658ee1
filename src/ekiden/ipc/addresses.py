"""Addresses as text, and listening sockets."""

import errno
import ipaddress
import os
import socket
from contextlib import suppress
from pathlib import Path

import psutil

from ekiden.errors import EkidenError


def join(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def split(address: str) -> tuple[str, int]:
    host, _, port = address.rpartition(":")
    return host.strip("[]"), int(port)


def listen(host: str, port: int = 0) -> socket.socket:
    """Port 0 leaves the choice to the system."""
    try:
        family = socket.getaddrinfo(host or None, 0, flags=socket.AI_PASSIVE)[0][0]
        return socket.create_server((host, port), family=family, backlog=256)
    except OSError as error:
        if port and error.errno in (errno.EADDRINUSE, errno.EACCES):
            raise EkidenError(
                f"Cannot listen on {join(host, port)}: {os.strerror(error.errno)}. "
                "Choose another --engine-port."
            ) from None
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


def from_other_hosts(host: str) -> str:
    """A guess at the address by which other hosts reach a socket bound to `host`.

    A name would be the simpler answer, but peers often cannot resolve a container's.
    """
    if not is_wildcard(host):
        return host
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    states, gateways = psutil.net_if_stats(), _default_interfaces()
    # Bridges such as Docker's are often listed before the interface that leads anywhere.
    interfaces = sorted(psutil.net_if_addrs().items(), key=lambda item: item[0] not in gateways)
    for name, entries in interfaces:
        if name in states and states[name].isup:
            for entry in entries:
                if entry.family == family:
                    address = ipaddress.ip_address(entry.address)
                    if not (address.is_loopback or address.is_link_local):
                        return entry.address
    return from_this_host(host)


def _default_interfaces() -> set[str]:
    """Those that carry a default route, where the system is Linux."""
    with suppress(OSError, IndexError):
        rows = [line.split() for line in Path("/proc/net/route").read_text().splitlines()]
        return {row[0] for row in rows if row[1] == row[7] == "00000000"}
    return set()
