"""The files that make up one GGUF model: a single one, or numbered parts."""

import re
from pathlib import Path

from ekiden.errors import EkidenError

MAGIC = b"GGUF"

_PART = re.compile(r"(.*)-(\d{5})-of-(\d{5})\.gguf")


def part_names(name: str) -> list[str]:
    """The names of all the parts, given any one."""
    if not (match := _PART.fullmatch(name)):
        return [name]
    stem, _, count = match.groups()
    return [f"{stem}-{index:05}-of-{count}.gguf" for index in range(1, int(count) + 1)] or [name]


def stem(name: str) -> str:
    """A name without its part number and extension."""
    match = _PART.fullmatch(name)
    return match[1] if match else name.removesuffix(".gguf")


def find_parts(first: Path) -> list[Path]:
    paths = [first.with_name(name) for name in part_names(first.name)]
    if paths[0] != first:
        raise EkidenError(f"{first} is a later part of a split file. Give {paths[0].name}.")
    for path in paths:
        try:
            with path.open("rb") as file:
                magic = file.read(len(MAGIC))
        except FileNotFoundError:
            raise EkidenError(
                f"{path.name} is missing from {path.parent}. "
                "Every part of a split GGUF file must be in the same folder."
            ) from None
        except OSError as error:
            raise EkidenError(f"Cannot read {path}: {error.strerror}.") from None
        if magic != MAGIC:
            raise EkidenError(
                f"{path} is not a GGUF file. Download it again."
                if path.suffix == ".gguf"
                else f"{path} is not a GGUF file. Give one, or the folder that holds config.json."
            )
    return paths
