"""Find a checkpoint: a folder or GGUF file as it is, or a hub repository in the local cache."""

import glob
import json
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from ekiden.errors import EkidenError
from ekiden.models.loader.gguf import parts, selection
from ekiden.protocol.messages import TEXT_FILES

_INDEX = "model.safetensors.index.json"
_FILES = [*TEXT_FILES, "model*.safetensors", _INDEX]
_NAME = r"\w[\w.-]*"


def fetch(model: str) -> Path:
    """Return the checkpoint's folder, or its first GGUF file. A cached model needs no network."""
    path = Path(os.path.expanduser(model))
    try:
        if model and path.is_dir():
            _refuse_folder_of_gguf(path)
            return path
        if path.is_file():
            return parts.find_parts(path)[0]
    except OSError as error:
        raise EkidenError(f"Cannot open {model}: {error.strerror}.") from None
    if match := re.fullmatch(rf"({_NAME}/{_NAME}):(.+)", model):
        return _cached_gguf(match[1], match[2]) or _download_gguf(match[1], match[2])
    if model.endswith(".gguf"):
        raise EkidenError(f"There is no file {model!r}. For the hub, give owner/name:Q4_K_M.")
    if not re.fullmatch(rf"{_NAME}(/{_NAME})?", model):
        raise EkidenError(f"There is no folder {model!r}, and it is not a hub id like owner/name.")
    return _cached(model) or _download(model)


def _has_safetensors(folder: Path) -> bool:
    return (folder / "model.safetensors").exists() or (folder / _INDEX).exists()


def _refuse_folder_of_gguf(folder: Path) -> None:
    if _has_safetensors(folder):
        return
    if found := selection.models_in(path.name for path in folder.glob("*.gguf")):
        raise EkidenError(f"{folder} is a folder. Give one of its GGUF files: {', '.join(found)}.")


def _cached(model: str) -> Path | None:
    from huggingface_hub import snapshot_download

    try:
        folder = Path(snapshot_download(model, allow_patterns=_FILES, local_files_only=True))
        needed = {"config.json", "tokenizer.json", "tokenizer_config.json"}
        if (folder / "model.safetensors").exists():
            needed.add("model.safetensors")
        else:
            needed.update(json.loads((folder / _INDEX).read_bytes())["weight_map"].values())
    except (OSError, ValueError, KeyError):
        return None
    # An interrupted download, or another program's, may have left only some of the files.
    return folder if all((folder / name).exists() for name in needed) else None


def _download(model: str) -> Path:
    from huggingface_hub import file_exists, hf_hub_download, snapshot_download

    with _hub_errors(model):
        # The config pins the commit, because a mirror's index can be ahead of the files it holds.
        commit = None
        with suppress(Exception):  # the snapshot meets the same failure, and reports it
            # Ask first: with no network, a download retries for 23 s.
            if file_exists(model, "config.json"):
                commit = Path(hf_hub_download(model, "config.json")).parent.name
        folder = Path(snapshot_download(model, revision=commit, allow_patterns=_FILES))
    tags = []
    if not _has_safetensors(folder):
        with suppress(EkidenError):  # offline, the loader says what the folder lacks
            tags = selection.tags(_list_gguf(model))
    if tags:
        raise EkidenError(
            f"{model} holds GGUF files. Choose one, as in {model}:{tags[0]}. "
            f"It has {', '.join(tags)}."
        )
    return folder


def _cached_gguf(repository: str, tag: str) -> Path | None:
    """Every snapshot counts, as downloading one file does not update the others."""
    from huggingface_hub.constants import HF_HUB_CACHE

    root = Path(HF_HUB_CACHE, "models--" + repository.replace("/", "--"), "snapshots")
    with suppress(OSError):
        for folder in sorted(root.iterdir(), key=os.path.getmtime, reverse=True):
            files = (path.relative_to(folder).as_posix() for path in folder.rglob("*.gguf"))
            found = selection.matching(selection.models_in(files), tag)
            if len(found) == 1 and all((folder / n).exists() for n in parts.part_names(found[0])):
                return folder / found[0]
    return None


def _download_gguf(repository: str, tag: str) -> Path:
    from huggingface_hub import snapshot_download

    first = selection.choose(repository, _list_gguf(repository), tag)
    patterns = [glob.escape(name) for name in parts.part_names(first)]
    with _hub_errors(repository):
        folder = Path(snapshot_download(repository, allow_patterns=patterns))
    return parts.find_parts(folder / first)[0]


def _list_gguf(repository: str) -> list[str]:
    from huggingface_hub import list_repo_files

    with _hub_errors(repository):
        return selection.models_in(list_repo_files(repository))


@contextmanager
def _hub_errors(model: str) -> Iterator[None]:
    from huggingface_hub import errors

    try:
        yield
    except errors.GatedRepoError:
        raise EkidenError(
            f"{model} is gated. Accept its terms on the hub, then set HF_TOKEN to your token."
        ) from None
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        raise EkidenError(
            f"{model} is neither a folder nor a model on the hub. "
            "Check the spelling, and set HF_TOKEN if it is private."
        ) from None
    except (errors.LocalEntryNotFoundError, errors.OfflineModeIsEnabled):
        raise EkidenError(
            f"{model} is not a folder or a downloaded model, and the hub did not provide it. "
            "Check the name, the network and HF_HUB_OFFLINE."
        ) from None
    except Exception as error:  # the client's transports raise many unrelated types
        reason = str(error).strip().partition("\n")[0] or type(error).__name__
        raise EkidenError(f"Downloading {model} failed: {reason}") from None
