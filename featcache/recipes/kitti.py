"""KITTI 3-D object detection: lidar frames, or the ground-truth object database."""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from featcache.recipes.common.geometry import Array
from featcache.recipes.lidar.job import LidarJob, setting

CLASSES = ("Car", "Pedestrian", "Cyclist", "Van", "Truck", "Person_sitting", "Tram", "Misc")


@dataclass
class Kitti(LidarJob):
    """KITTI 3-D object detection: one sample per frame or, with objects=true, per box.

    Inputs are `velodyne/<frame>.bin` files, or any folders above them; `calib` and `label_2` lie beside `velodyne`.
    Points are x, y, z, reflectance. Boxes are x, y, z (the centre), length, width, height, heading.
    Both are in the lidar's frame: x ahead, y left, z up; m and rad.
    """

    classes: tuple[str, ...] = setting("classes", CLASSES)
    margin: float = setting("margin", 0.01)  # OpenPCDet's

    version = 1

    COLUMNS = 4
    LABEL_FOLDER = "label_2"
    MATRICES: ClassVar = {"P0": 4, "P1": 4, "P2": 4, "P3": 4, "R0_rect": 3, "Tr_velo_to_cam": 4, "Tr_imu_to_velo": 4}
    NEEDED = ("P2", "R0_rect", "Tr_velo_to_cam")
    PILLAR_RANGE = (0, -39.68, -3, 69.12, 39.68, 1)

    def centres(self, xyz: Array, heights: Array, calib: dict[str, Array]) -> Array:
        # A label locates the middle of its box's bottom, in the rectified camera's frame.
        to_camera = calib["R0_rect"] @ calib["Tr_velo_to_cam"]
        centres: Array = (xyz - to_camera[:, 3]) @ np.linalg.inv(to_camera[:, :3]).T
        centres[:, 2] += heights / 2
        return centres
