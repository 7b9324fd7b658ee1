"""The cluster key, the shared secret that authenticates our processes to each other."""

import os
import secrets
import tempfile
from contextlib import suppress
from pathlib import Path

import platformdirs

from ekiden.errors import EkidenError

VARIABLE = "EKIDEN_CLUSTER_KEY"
MIN_KEY_BYTES = 16


def cluster_key() -> bytes:
    if (text := os.environ.get(VARIABLE)) is not None:
        return _checked(os.fsencode(text), VARIABLE)
    path = platformdirs.user_config_path("ekiden") / "cluster-key"
    try:
        if not path.exists():
            _create(path)
        return _checked(path.read_bytes(), str(path))
    except OSError as error:
        raise EkidenError(
            f"Cannot use the cluster key in {path}: {error.strerror}. Set {VARIABLE} instead."
        ) from None


def _create(path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
    with tempfile.NamedTemporaryFile("w", dir=path.parent) as file:  # readable by us alone
        file.write(secrets.token_hex(32) + "\n")
        file.flush()
        os.fsync(file.fileno())
        # A link, not a rename: of two workers that start together, both must get the first key.
        with suppress(FileExistsError):
            os.link(file.name, path)


def _checked(raw: bytes, origin: str) -> bytes:
    key = raw.removeprefix(b"\xef\xbb\xbf").strip()  # editors add both when a key is copied
    if len(key) < MIN_KEY_BYTES:
        raise EkidenError(
            f"The cluster key in {origin} has fewer than {MIN_KEY_BYTES} characters. "
            "Make one with: openssl rand -hex 32"
        )
    return key
