"""Find a checkpoint: a folder as it is, or a hub repository in the local cache."""

import json
import os
import re
from pathlib import Path

from ekiden.errors import EkidenError
from ekiden.protocol.messages import TEXT_FILES

_INDEX = "model.safetensors.index.json"
_FILES = [*TEXT_FILES, "model*.safetensors", _INDEX]


def fetch(model: str) -> Path:
    """Return the checkpoint's folder. A model that is already cached needs no network."""
    path = Path(os.path.expanduser(model))
    try:
        if model and path.is_dir():
            return path
        if path.is_file():
            raise EkidenError(f"{model} is a file. Give the folder that holds config.json.")
    except OSError as error:
        raise EkidenError(f"Cannot open {model}: {error.strerror}.") from None
    if not re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", model):
        raise EkidenError(f"There is no folder {model!r}, and it is not a hub id like owner/name.")
    return _cached(model) or _download(model)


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
    from huggingface_hub import errors, snapshot_download

    try:
        return Path(snapshot_download(model, allow_patterns=_FILES))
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
