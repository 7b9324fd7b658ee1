"""A fixture that keeps throw-away checkpoints out of the usual cache."""

import os
from pathlib import Path

import platformdirs
import pytest


@pytest.fixture
def weights_cache(tmp_path, monkeypatch):
    """An empty cache of packed weights, beside the usual cache of kernels."""
    usual = Path(os.environ.get("EKIDEN_CACHE_DIR") or platformdirs.user_cache_dir("ekiden"))
    root = tmp_path / "cache"
    root.mkdir()
    (usual / "kernels-v1").mkdir(parents=True, exist_ok=True)
    (root / "kernels-v1").symlink_to(usual.resolve() / "kernels-v1")
    monkeypatch.setenv("EKIDEN_CACHE_DIR", str(root))
    return root / "weights-v1"
