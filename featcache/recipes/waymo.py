"""Waymo Open perception, in the KITTI-like layouts that Open3D-ML and mmdetection3d (up to 1.3) convert it to."""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar

import numpy as np

import featcache as fc
from featcache.inputs.filesystem import public
from featcache.recipes.common.dataset_files import read_if_there
from featcache.recipes.common.geometry import Array
from featcache.recipes.lidar.frame import LidarFrame, beside, folder_and_frame
from featcache.recipes.lidar.job import FrameBoxes, LidarJob, setting

CAMERAS = range(5)
MMDETECTION_TYPES = {"Car", "Pedestrian", "Cyclist", "Sign"}


@dataclass
class Waymo(LidarJob):
    """Waymo Open perception as Open3D-ML or mmdetection3d converts it: a sample per frame or per box (objects=true).

    Inputs are `velodyne/<frame>.bin` files, or any folders above them; `calib` and `label_all` lie beside `velodyne`.
    Points are x, y, z, intensity, elongation, and the converter's sixth value. Boxes are x, y, z (the centre), length,
    width, height, heading. Both are in the vehicle's frame: x ahead, y left, z up; m and rad.
    """

    classes: tuple[str, ...] = setting("classes", ("VEHICLE", "PEDESTRIAN", "CYCLIST", "SIGN"))
    pillar_size: float = setting("pillar_size", 0.32)
    max_points: int = setting("max_points", 20)
    max_pillars: int = setting("max_pillars", 32_000)

    version = 1

    COLUMNS = 6
    LABEL_FOLDER = "label_all"
    MATRICES: ClassVar = {
        **{f"P{camera}": 4 for camera in CAMERAS},
        "R0_rect": 3,
        **{f"Tr_velo_to_cam_{camera}": 4 for camera in CAMERAS},
    }
    NEEDED = ("P2", "R0_rect", "Tr_velo_to_cam_0")
    PILLAR_RANGE = (-74.88, -74.88, -2, 74.88, 74.88, 4)

    def _read(self, path: str) -> LidarFrame:
        try:
            return super()._read(path)
        except fc.Error as error:
            if read_if_there(beside(path, "calib")) is not None:
                raise
            raise fc.Error(
                f"{error} If mmdetection3d 1.4 or later converted it, labels and calibration are in pickles, which "
                "this recipe does not read: convert it with Open3D-ML, or with mmdetection3d 1.3."
            ) from None

    def _boxes(self, frame: LidarFrame) -> FrameBoxes:
        types = frame.lines.with_boxes.types
        if not _is_in_cameras_frame(frame):
            return FrameBoxes(frame.boxes(None), types)
        if "car" not in map(str.casefold, self.classes):
            types = ["VEHICLE" if name == "Car" else name for name in types]
        return FrameBoxes(frame.boxes(_to_camera(frame)), types)

    def _label_fault(self, frame: LidarFrame) -> str | None:
        if not _is_in_cameras_frame(frame):
            return None
        return (
            f"Labels such as {public(beside(frame.path, self.LABEL_FOLDER))} are in the camera's frame, as "
            "mmdetection3d writes them. The first release took them for the vehicle's, so its boxes are in the wrong "
            "places."
        )

    def split(self, folder: str, frame: str) -> str:
        prefix = frame.partition("_")[0]
        return prefix if prefix in ("train", "val", "test") else folder


def _to_camera(frame: LidarFrame) -> Array:
    matrix: Array = frame.calib["R0_rect"] @ frame.calib["Tr_velo_to_cam_0"]
    return matrix


def _is_in_cameras_frame(frame: LidarFrame) -> bool:
    """Open3D-ML's labels are in the vehicle's frame, and mmdetection3d's in the front camera's.

    No file says which. The types' names are a hint, but people rename them, and Open3D-ML's first converter wrote its
    own names with the camera's frame. So the frame in which more boxes hold points is taken.
    """
    types = set(frame.lines.with_boxes.types)
    has_their_types = bool(types) and types <= MMDETECTION_TYPES
    low = frame.is_at_traffic_height()
    if not has_their_types and (~low).sum() <= len(low) // 4:  # a few may be signs, or on a hill
        return False
    if not np.linalg.det(_to_camera(frame)[:, :3]):  # a stand-in, where the labels need no calibration
        return False
    gain = frame.occupied(frame.boxes(_to_camera(frame))) - frame.occupied(frame.boxes(None))
    if gain:
        return gain > 0
    return folder_and_frame(frame.path)[1].isdigit() and (has_their_types or not low.any())
