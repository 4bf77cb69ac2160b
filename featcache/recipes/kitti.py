"""KITTI 3-D object detection: lidar frames, or the ground-truth object database."""

from __future__ import annotations

import os
import struct
from dataclasses import dataclass, field
from typing import ClassVar

import numpy as np

import featcache as fc
from featcache.inputs.filesystem import public
from featcache.inputs.reading import open_bytes
from featcache.recipes.common.dataset_files import read_if_there
from featcache.recipes.common.geometry import Array
from featcache.recipes.lidar.frame import LidarFrame, beside
from featcache.recipes.lidar.job import FrameBoxes, LidarJob, setting, warn_once
from featcache.recipes.lidar.kitti_text import parse_plane

CLASSES = ("Car", "Pedestrian", "Cyclist", "Van", "Truck", "Person_sitting", "Tram", "Misc")
PNG_START = b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR"  # the width and the height follow


@dataclass
class Kitti(LidarJob):
    """KITTI 3-D object detection: one sample per frame or, with objects=true, per box.

    Inputs are `velodyne/<frame>.bin` files, or any folders above them, or lists such as `ImageSets/train.txt`.
    `calib` and `label_2` lie beside `velodyne`.
    Points are x, y, z, reflectance. Boxes are x, y, z (the centre), length, width, height, heading.
    Both are in the lidar's frame: x ahead, y left, z up; m and rad.
    """

    classes: tuple[str, ...] = setting("classes", CLASSES)
    margin: float = setting("margin", 0.01)  # OpenPCDet's
    camera_view: bool = field(
        default=False, metadata={"help": "Keep only the points that fall in the frame's image_2, and add image_shape."}
    )
    annotations: bool = field(
        default=False, metadata={"help": "Add annos: every label line in the camera's frame, as evaluation needs them."}
    )
    road_planes: bool = field(default=False, metadata={"help": "Add road_plane, from `planes` where a frame has one."})

    version = 1

    COLUMNS = 4
    LABEL_FOLDER = "label_2"
    MATRICES: ClassVar = {"P0": 4, "P1": 4, "P2": 4, "P3": 4, "R0_rect": 3, "Tr_velo_to_cam": 4, "Tr_imu_to_velo": 4}
    NEEDED = ("P2", "R0_rect", "Tr_velo_to_cam")
    PILLAR_RANGE = (0, -39.68, -3, 69.12, 39.68, 1)

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in ("annotations", "road_planes"):
            if self.objects and getattr(self, name):
                raise fc.UsageError(f"{name} belong to frames, not to objects. Set only one of {name} and objects.")

    def companions(self, path: str) -> list[str]:
        files = super().companions(path)
        if self.camera_view:
            files.append(beside(path, "image_2", ".png"))
        if self.road_planes:
            files.append(beside(path, "planes"))
        return files

    def _boxes(self, frame: LidarFrame) -> FrameBoxes:
        boxes = frame.boxes(_to_camera(frame))
        if _is_in_lidars_frame(frame, boxes):
            raise fc.Error(
                f"{beside(frame.path, self.LABEL_FOLDER)} seems to locate its boxes in the lidar's frame, since they "
                "hold points only in that frame. KITTI's labels give the middle of a box's bottom in the camera's "
                "frame. Export the labels that way."
            )
        return FrameBoxes(boxes, frame.lines.with_boxes.types)

    def _label_fault(self, frame: LidarFrame) -> str | None:
        if not _is_in_lidars_frame(frame, frame.boxes(_to_camera(frame))):
            return None
        return (
            f"Labels such as {public(beside(frame.path, self.LABEL_FOLDER))} are in the lidar's frame. The first "
            "release took them for the camera's, so its boxes are in the wrong places. Those frames now fail."
        )

    def _visible_points(self, frame: LidarFrame) -> tuple[Array, dict[str, object]]:
        if not self.camera_view:
            return super()._visible_points(frame)
        image = beside(frame.path, "image_2", ".png")
        height, width = _image_shape(image)
        to_camera, projection = _to_camera(frame), frame.calib["P2"]
        if not 0.3 * width < projection[0, 2] < 0.7 * width:
            raise fc.Error(
                f"{public(image)} is {width} pixels wide, but P2 puts its middle at {projection[0, 2]:.0f}, so "
                "camera_view would keep the wrong points. Use the images at their original size, or scale P2 too."
            )
        with np.errstate(divide="ignore", invalid="ignore"):
            in_camera = to_camera[:, :3] @ frame.points[:, :3].T + to_camera[:, 3:]
            depth = in_camera[2]
            # OpenPCDet divides by this depth, and not by the projection's third row, which is some millimetres more.
            column, row = (projection[:2, :3] @ in_camera + projection[:2, 3:]) / depth
        visible = (depth > 0) & (column >= 0) & (column < width) & (row >= 0) & (row < height)
        return frame.points.compress(visible, axis=0), {"image_shape": np.array([height, width], np.int32)}

    def _more_features(self, frame: LidarFrame, kept: Array) -> dict[str, object]:
        features: dict[str, object] = {}
        if self.annotations:
            features["annos"] = _annotations(frame, kept)
        if self.road_planes:
            path = beside(frame.path, "planes")
            text = read_if_there(path)
            if text is None and self._is_for_training(frame.path):
                warn_once(
                    f"{public(os.path.dirname(path))} lacks the road planes of some or all frames. They get zeros, "
                    "and has_road_plane is False."
                )
            features["road_plane"] = np.zeros(4) if text is None else parse_plane(text, path)
            features["has_road_plane"] = text is not None
        return features


def _to_camera(frame: LidarFrame) -> Array:
    """(3, 4): from the lidar's frame to the rectified camera's."""
    matrix: Array = frame.calib["R0_rect"] @ frame.calib["Tr_velo_to_cam"]
    return matrix


def _is_in_lidars_frame(frame: LidarFrame, boxes: Array) -> bool:
    """Some labelling tools write KITTI's lines with the lidar's coordinates."""
    if not frame.is_at_traffic_height().any():
        return False
    return frame.occupied(frame.boxes(None)) > 2 * frame.occupied(boxes)


def _annotations(frame: LidarFrame, kept: Array) -> dict[str, object]:
    """Every label line, with the names and the order of sizes that OpenPCDet's evaluation reads."""
    rows = frame.lines.rows
    index = np.full(len(rows), -1, np.int64)
    index[np.array(frame.lines.places_of_boxes, np.int64)[kept]] = np.arange(len(kept))
    return {
        "name": frame.lines.types,
        "truncated": rows[:, 0],
        "occluded": rows[:, 1],
        "alpha": rows[:, 2],
        "bbox": rows[:, 3:7],  # left, top, right, bottom in pixels
        "dimensions": rows[:, [9, 7, 8]],  # length, height, width
        "location": rows[:, 10:13],
        "rotation_y": rows[:, 13],
        "index": index,  # the line's row in `boxes`, or -1
    }


def _image_shape(path: str) -> tuple[int, int]:
    """Height and width, from the file's header."""
    try:
        with open_bytes(path) as file:
            header = file.read(len(PNG_START) + 8)
    except FileNotFoundError:
        raise fc.Error(
            f"{public(path)} is missing, and camera_view needs its size. Unpack KITTI's left colour images, or leave "
            "camera_view out."
        ) from None
    if not header.startswith(PNG_START) or len(header) < len(PNG_START) + 8:
        raise fc.Error(f"{public(path)} is cut off, or is no PNG image. Copy it again.")
    width, height = struct.unpack(">II", header[len(PNG_START) :])
    return height, width
