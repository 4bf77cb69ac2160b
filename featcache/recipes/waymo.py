"""Waymo Open perception, in the KITTI-like layout that Open3D-ML's `preprocess_waymo.py` writes."""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar

from featcache.recipes.common.geometry import Array
from featcache.recipes.lidar.job import LidarJob, setting

CAMERAS = range(5)


@dataclass
class Waymo(LidarJob):
    """Waymo Open perception as Open3D-ML converts it: one sample per frame or, with objects=true, per box.

    Inputs are `velodyne/<frame>.bin` files, or any folders above them; `calib` and `label_all` lie beside `velodyne`.
    Points are x, y, z, intensity, elongation, time. Boxes are x, y, z (the centre), length, width, height, heading.
    Both are in the vehicle's frame: x ahead, y left, z up; m and rad.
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

    def centres(self, xyz: Array, heights: Array, calib: dict[str, Array]) -> Array:
        return xyz  # unlike KITTI's, these labels already give the centre in the points' frame

    def split(self, folder: str, frame: str) -> str:
        prefix = frame.partition("_")[0]
        return prefix if prefix in ("train", "val", "test") else folder
