"""What is needed of a model without loading it, whether it is a folder or a GGUF file."""

import logging
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from ekiden.models.loader.gguf.summary import summarize
from ekiden.protocol.messages import TEXT_FILES

log = logging.getLogger(__name__)


def text_files(model: Path) -> dict[str, bytes]:
    if model.is_file():
        return summarize(model).files
    paths = (model / name for name in TEXT_FILES)
    return {path.name: path.read_bytes() for path in paths if path.is_file()}


def tokenizer_json(model: Path) -> str:
    if model.is_file():
        return summarize(model).files["tokenizer.json"].decode()
    return (model / "tokenizer.json").read_text(encoding="utf-8-sig")


@contextmanager
def text_folder(model: Path) -> Iterator[Path]:
    """A folder that holds the text files, for as long as the context lasts."""
    if not model.is_file():
        yield model
        return
    with tempfile.TemporaryDirectory(prefix="ekiden-") as folder:
        for name, data in text_files(model).items():
            Path(folder, name).write_bytes(data)
        yield Path(folder)


def weight_bytes(model: Path) -> int:
    if model.is_file():
        return summarize(model).weight_bytes
    return sum(file.stat().st_size for file in model.glob("*.safetensors") if file.is_file())


def warn_if_widened(model: Path) -> None:
    if model.is_file() and (summary := summarize(model)).widened_types:
        log.warning(
            "%s has tensors of type %s, which Ekiden widens to float16, so its weights take "
            "%.2f GiB. A Q4_K_M, Q5_K_M, Q6_K or Q8_0 file runs at about its own size.",
            model.name,
            ", ".join(summary.widened_types),
            summary.weight_bytes / 2**30,
        )
