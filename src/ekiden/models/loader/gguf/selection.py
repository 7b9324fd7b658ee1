"""Which of a repository's files `owner/name:Q4_K_M` means."""

import re
from collections.abc import Iterable
from pathlib import PurePosixPath

from ekiden.errors import EkidenError
from ekiden.models.loader.gguf.parts import part_names, stem

_QUANTIZATION = re.compile(r"(?<![a-z0-9])(?:(?:[it]?q|mxfp|nvfp)\d\w*|b?fp?(?:16|32))", re.I)


def models_in(files: Iterable[str]) -> list[str]:
    """The first part of each language model. One that is there both whole and split counts once."""
    firsts = {part_names(name)[0] for name in files if name.endswith(".gguf")}
    by_stem = {stem(name): name for name in sorted(firsts, key=len, reverse=True)}
    return sorted(name for name in by_stem.values() if "mmproj" not in name.lower())


def matching(models: list[str], tag: str) -> list[str]:
    """The tag is a file's name, or a whole word of it: F16 is not BF16, nor Q4_K Q4_K_M."""
    wanted = stem(tag.lower())
    stems = {name: stem(name).lower() for name in models}
    word = re.compile(rf"(?<![a-z0-9]){re.escape(wanted)}(?!\w)")
    return (
        [name for name in models if stems[name] == wanted]
        or [name for name in models if PurePosixPath(stems[name]).name == wanted]
        or [name for name in models if word.search(stems[name])]
    )


def choose(repository: str, models: list[str], tag: str) -> str:
    if not models:
        raise EkidenError(f"{repository} has no GGUF model. Leave out :{tag} to use safetensors.")
    found = matching(models, tag)
    if not found:
        raise EkidenError(f"{repository} has no {tag} file. It has {', '.join(tags(models))}.")
    if len(found) > 1:
        raise EkidenError(
            f"{repository} has several {tag} files: {', '.join(found)}. "
            f"Name one, as in {repository}:{found[0]}."
        )
    return found[0]


def tags(models: list[str]) -> list[str]:
    """For each model, its quantization if that selects it alone, or else its name."""

    def tag(name: str) -> str:
        words: list[str] = _QUANTIZATION.findall(stem(name))
        return words[-1].upper() if words and matching(models, words[-1]) == [name] else name

    return [tag(name) for name in models]
