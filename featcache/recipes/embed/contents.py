"""Which model a name stands for today, so that a cache never mixes the embeddings of two."""

from __future__ import annotations

import hashlib
import json
import os
from pathlib import Path

from featcache.job.settings import Contents

# What loading reads. A trainer's folder has much else: logs, an optimizer's state, earlier checkpoints.
_FILES = (
    *("model*.safetensors", "pytorch_model*.bin", "adapter_model.*"),
    *("*config*.json", "modules.json"),
    *("*token*.json", "vocab.*", "merges.txt", "*.model", "*.jinja"),
)


def contents_of(model: str, revision: str) -> Contents:
    """A folder's digest, or a hub model's commit. A model out of reach counts as unchanged."""
    folder = Path(os.path.expanduser(model))
    if folder.is_dir():
        return Contents(files=_digest(folder))
    commit = _commit(model, revision)
    return Contents(commit=commit) if commit else Contents(files=None, commit=None)


def _digest(folder: Path) -> str | None:
    found = hashlib.sha256()
    try:
        for path in _files_in(folder):
            found.update(f"{path.relative_to(folder).as_posix()} {path.stat().st_size}".encode())
            with path.open("rb") as file:
                while block := file.read(1 << 20):
                    found.update(block)
    except (OSError, ValueError, LookupError, TypeError):  # loading it will say what is wrong
        return None
    return found.hexdigest()[:16]


def _files_in(folder: Path) -> list[Path]:
    listing = folder / "modules.json"
    modules = json.loads(listing.read_bytes()) if listing.exists() else []
    files = {path for pattern in _FILES for path in folder.glob(pattern)}
    for module in modules:
        if module["path"]:
            files.update(path for pattern in _FILES for path in (folder / module["path"]).rglob(pattern))
    return sorted(path for path in files if path.is_file())


def _commit(model: str, revision: str) -> str | None:
    """The one that workers will load: the hub's or, where that cannot be reached, the one last downloaded."""
    from huggingface_hub import hf_hub_download
    from huggingface_hub.errors import EntryNotFoundError, LocalEntryNotFoundError

    for name in "config.json", "modules.json":  # a sentence-transformers model may have only the second
        try:
            return Path(hf_hub_download(model, name, revision=revision)).parent.name[:16]
        except LocalEntryNotFoundError:
            break
        except EntryNotFoundError:
            continue
        except (OSError, ValueError):
            break
    return None
