"""`ImageSets/<name>.txt`, the lists of frames by which KITTI's layout is split."""

from __future__ import annotations

import functools
import os
from collections.abc import Sequence

import featcache as fc
from featcache.inputs.filesystem import public
from featcache.recipes.common.dataset_files import folder_name, read_if_there
from featcache.recipes.lidar.frame import folder_and_frame
from featcache.recipes.lidar.kitti_text import parse_frame_names

FOLDER = "ImageSets"


def listed_scans(path: str) -> list[str] | None:
    """The scans that an image set names. None for any other file, even for a list of paths in that folder."""
    if folder_name(path) != FOLDER or not path.endswith(".txt"):
        return None
    frames = parse_frame_names(read_if_there(path) or b"", path)
    if not frames or any("." in frame or "/" in frame for frame in frames):
        return None
    root, name = folder_and_frame(path)
    return [f"{root}/{_split_of(name)}/velodyne/{frame}.bin" for frame in frames]


def image_set_paths(scan: str, names: Sequence[str]) -> list[str]:
    root = os.path.dirname(folder_and_frame(scan)[0])
    return [f"{root}/{FOLDER}/{name}.txt" for name in names]


def image_set_of(scan: str, names: Sequence[str]) -> str:
    """Which of the image sets lists the scan, or "" if none does."""
    folder, frame = folder_and_frame(scan)
    is_test = os.path.basename(folder).startswith("test") or frame.startswith("test_")
    found = [
        name
        for name, path in zip(names, image_set_paths(scan, names))
        if _bare(frame) in _frames(read_if_there(path), path) and (_split_of(name) == "testing") == is_test
    ]
    if len(found) > 1:
        raise fc.Error(
            f"{public(scan)} is in the image sets {' and '.join(found)}, but its tag image_set can name only one. "
            "Give image_sets lists that do not overlap."
        )
    return found[0] if found else ""


def _split_of(name: str) -> str:
    """`training` and `testing` both number their frames from 0, so only a list's name tells which it means."""
    return "testing" if name.startswith("test") else "training"


@functools.lru_cache(maxsize=8)
def _frames(data: bytes | None, path: str) -> frozenset[str]:
    if data is None:
        raise fc.Error(f"{public(path)} is missing. Correct the name in image_sets, or put the list there.")
    return frozenset(map(_bare, parse_frame_names(data, path)))


def _bare(frame: str) -> str:
    """Some lists name a frame's file, and a spreadsheet drops a number's zeros."""
    return os.path.basename(frame).removesuffix(".bin").removesuffix(".png").removesuffix(".txt").lstrip("0")
