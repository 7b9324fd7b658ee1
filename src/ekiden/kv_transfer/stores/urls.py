"""Parses the built-in stores' URLs. No error quotes a URL, as it may hold a password."""

import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import SplitResult, unquote, urlsplit

from ekiden.config.options import parse_size
from ekiden.errors import EkidenError

MAX_SIZE = 2**56
MAX_TTL_SECONDS = 10 * 365 * 86400

_FORMS = {
    "memory": "memory://?size=2GiB",
    "file": "file:///absolute/folder?size=20GiB",
    "redis": "redis://[user:password@]host:6379[/db]?ttl=86400",
    "rediss": "rediss://[user:password@]host:6379[/db]?ttl=86400",
    "mooncake": "mooncake://host:50051?size=1GiB",
}


@dataclass(frozen=True)
class RedisSettings:
    host: str
    port: int
    db: int
    username: str | None
    password: str | None = field(repr=False)
    ttl_seconds: int
    tls: dict[str, str] | None


def scheme(url: str) -> str:
    match = re.match(r"([a-z][a-z0-9+.-]{0,31})://", url, re.I)
    if match is None:
        examples = ", ".join(_FORMS[name] for name in ("memory", "file"))
        raise EkidenError(f"--kv-store takes a URL, like {examples} or redis://host:6379.")
    return match[1].lower()


def check(url: str) -> None:
    parsers: dict[str, Callable[[str], object]]
    parsers = {
        "memory": memory,
        "file": disk,
        "redis": redis,
        "rediss": redis,
        "mooncake": mooncake,
    }
    if parse := parsers.get(scheme(url)):
        parse(url)


def redact(text: str, url: str) -> str:
    """Take a URL, and the password in it, out of a library's or plug-in's error message."""
    text = text.replace(url, f"{scheme(url)}://...")
    with suppress(ValueError):
        if password := urlsplit(url).password:
            return text.replace(password, "***").replace(unquote(password), "***")
    return text


def memory(url: str) -> int:
    parts, settings = _split(url, "size")
    if parts.netloc or parts.path.strip("/"):
        raise _invalid(url, "takes no host or path")
    return _size(url, settings.get("size", "2GiB"), least=1)


def disk(url: str) -> tuple[Path, int]:
    parts, settings = _split(url, "size")
    path = unquote(parts.path)
    if parts.netloc not in ("", "localhost") or not path or "\0" in path:
        raise _invalid(url, "needs an absolute path, so three slashes")
    return Path(path), _size(url, settings.get("size", "20GiB"), least=1)


def redis(url: str) -> RedisSettings:
    secure = scheme(url) == "rediss"
    files = ("ssl_ca_certs", "ssl_certfile", "ssl_keyfile") if secure else ()
    parts, settings = _split(url, "ttl", *files)
    host, port = _server(url, parts, 6379)
    db, ttl = parts.path.strip("/") or "0", settings.pop("ttl", "86400")
    if not re.fullmatch(r"[0-9]{1,9}", db):
        raise _invalid(url, "has a path that is no database number")
    if not re.fullmatch(r"[0-9]{1,10}", ttl) or not 0 < int(ttl) <= MAX_TTL_SECONDS:
        raise _invalid(url, f"needs a ttl of 1 to {MAX_TTL_SECONDS} seconds")
    user, password = (unquote(text) if text else None for text in (parts.username, parts.password))
    return RedisSettings(
        host, port, int(db), user, password, int(ttl), settings if secure else None
    )


def mooncake(url: str) -> tuple[str, int, int]:
    """The master's host and port, and the memory to lend."""
    parts, settings = _split(url, "size")
    if "@" in parts.netloc or parts.path.strip("/"):
        raise _invalid(url, "takes no user, password or path")
    size = _size(url, settings.get("size", "1GiB"), least=0)
    if 0 < size < 16 * 2**20:
        raise _invalid(url, "needs a size of 0, or at least 16MiB")
    return *_server(url, parts, 50051), size


def _split(url: str, *names: str) -> tuple[SplitResult, dict[str, str]]:
    try:
        parts = urlsplit(url)
    except ValueError:
        raise _invalid(url, "cannot be read") from None
    pairs = [pair.partition("=") for pair in parts.query.split("&") if pair]
    settings = {name: unquote(value) for name, _, value in pairs}
    if "#" in url or len(settings) < len(pairs) or not settings.keys() <= set(names):
        raise _invalid(url, f"takes only {' and '.join(names)} after the ?, once, and no #")
    return parts, settings


def _server(url: str, parts: SplitResult, default_port: int) -> tuple[str, int]:
    with suppress(ValueError):
        if parts.hostname and parts.port != 0:
            return parts.hostname, parts.port or default_port
    raise _invalid(url, "needs a host, and a port from 1 to 65535")


def _size(url: str, text: str, least: int) -> int:
    size = parse_size(text)
    if not least <= size <= MAX_SIZE:
        raise _invalid(url, f"needs a size of {least} to {MAX_SIZE} bytes")
    return size


def _invalid(url: str, what: str) -> EkidenError:
    name = scheme(url)
    return EkidenError(
        f"A {name} URL for --kv-store {what}. Write it like {_FORMS[name]}, "
        "with %23 for # and likewise for other special characters."
    )
