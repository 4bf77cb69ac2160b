"""Where the sound files that a manifest names may lie, for a build to stamp them."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import suppress

import featcache as fc
from featcache.inputs.reading import is_url
from featcache.recipes.audio import cuts, manifests
from featcache.recipes.common.parts import Parts

_BAD_ENTRY = (fc.Error, KeyError, TypeError, AttributeError)  # its sample fails, and says why


def source_folders(audio_root: str | None, folder: str) -> list[str]:
    """Where the relative sources of a manifest in `folder` may start."""
    if not audio_root:
        return [os.getcwd(), folder]
    root = os.fspath(audio_root)
    return [root if is_url(root) else os.path.expanduser(root)]


class SourceFinder:
    def __init__(self, audio_root: str | None, part: int) -> None:
        self.audio_root = audio_root
        self.parts = Parts(manifests.entries, part)

    def __call__(self, item: object) -> list[str]:
        """`item` is an input: a manifest, a part or an entry of one, or something that names no files."""
        if isinstance(item, dict):
            return self._paths([item], os.getcwd())
        if isinstance(item, str) and manifests.is_manifest(item) and (os.path.isabs(item) or is_url(item)):
            return self._paths([entry for _, entry in self.parts.read(item)], os.path.dirname(item))
        if isinstance(item, tuple) and manifests.is_manifest(str(item[0])) and isinstance(item[1], int):
            return self._paths([entry for _, entry in self.parts.read(item)], os.path.dirname(item[0]))
        return []

    def _paths(self, entries: list[manifests.Unparsed], folder: str) -> list[str]:
        folders = source_folders(self.audio_root, folder)
        paths = []
        for entry in entries:
            with suppress(*_BAD_ENTRY):
                for name in _files_of(cuts.as_cut(manifests.parse(entry, ""))):
                    paths += cuts.places_of(name, folders)
        return paths


def _files_of(cut: cuts.Cut) -> Iterator[str]:
    for track in cut.get("tracks", ()):
        yield from _files_of(track["cut"])
    for source in cut["recording"]["sources"] if "recording" in cut else ():
        if source["type"] in ("file", "url"):
            yield source["source"]
