"""One lidar frame as its files give it, and the checks that it is what the recipe takes it for."""

from __future__ import annotations

import os
from dataclasses import dataclass

import numpy as np

import featcache as fc
from featcache.recipes.common.dataset_files import read
from featcache.recipes.common.geometry import Array
from featcache.recipes.lidar.kitti_text import LabelLines
from featcache.recipes.lidar.points import points_in_boxes

WIDTHS = range(3, 9)  # the columns that scans of other datasets have
TELLING_VALUES = 2048  # at a scan's start
TELLING_BOXES = 8
TRAFFIC_HEIGHT = 3  # metres above or below the sensor or the road, within which nearly all boxes' centres lie


@dataclass(frozen=True)
class LidarFrame:
    path: str  # of the scan
    points: Array  # (N, C)
    calib: dict[str, Array]
    lines: LabelLines  # with DontCare
    labelled: bool  # whether it has a label file

    def boxes(self, to_camera: Array | None) -> Array:
        """(M, 7) in the points' frame, without DontCare.

        With `to_camera` (3, 4), a label locates the middle of its box's bottom in that camera's frame, as KITTI's
        do. Without, it locates the box's centre in the points' frame.
        """
        rows = self.lines.with_boxes.rows
        height, width, length = rows[:, 7:10].T
        centres = rows[:, 10:13]
        if to_camera is not None:
            try:
                centres = (centres - to_camera[:, 3]) @ np.linalg.inv(to_camera[:, :3]).T
            except np.linalg.LinAlgError:
                calib = beside(self.path, "calib")
                raise fc.Error(f"{calib}: the transform to the camera has no inverse. Restore the file.") from None
            centres[:, 2] += height / 2
        return np.column_stack([centres, length, width, height, -rows[:, 13] - np.pi / 2])

    def is_at_traffic_height(self) -> Array:
        """For each box, whether its label's z could be a height. In a camera's frame, z is the distance ahead."""
        low: Array = np.abs(self.lines.with_boxes.rows[:, 12]) < TRAFFIC_HEIGHT
        return low

    def occupied(self, boxes: Array) -> int:
        """How many of the first boxes hold a point. Boxes that are read in the wrong frame seldom do."""
        return sum(len(members) > 0 for members in points_in_boxes(self.points, boxes[:TELLING_BOXES], 0))


def folder_and_frame(scan: str) -> tuple[str, str]:
    """The folder that holds `velodyne`, and the frame's name."""
    return os.path.dirname(os.path.dirname(scan)), os.path.basename(scan).removesuffix(".bin")


def beside(scan: str, kind: str, suffix: str = ".txt") -> str:
    """The frame's file in another folder, such as `calib`."""
    folder, frame = folder_and_frame(scan)
    return f"{folder}/{kind}/{frame}{suffix}"


def read_points(path: str, columns: int) -> Array:
    data = read(path, "a scan")
    if not data or len(data) % (4 * columns):
        raise fc.Error(
            f"{path} is cut off, or is no scan of this dataset: it has {len(data)} bytes, and each point takes "
            f"{4 * columns} ({columns} float32 values). Copy it again, or check the recipe's name."
        )
    points = np.frombuffer(data, "<f4").reshape(-1, columns)
    # The format has no header, but other bytes read as float32 soon give a wild number.
    start = points[:256, :3]
    if (np.abs(start[np.isfinite(start)]) > 1e5).any():
        raise fc.Error(
            f"{path} does not hold points of {columns} float32 values: some coordinates would lie beyond "
            "100 km. Copy it again, or check the recipe's name."
        )
    return points


def other_width(points: Array) -> int | None:
    """The number of columns that a scan really has, if that is clearly not the number that it was read with.

    On average, two values of one column differ less than values of different columns do, in whatever order the
    points are. So the values that lie one true row apart are the most alike.
    """
    columns = points.shape[1]
    values = points.reshape(-1)[:TELLING_VALUES]
    if len(values) < TELLING_VALUES // 4:
        return None
    widths = [width for width in WIDTHS if width != columns and points.size % width == 0]
    # A lidar that fires its high and low lasers in turn has a period of several points too.
    widths = [width for width in widths if width % columns or _alternate_sides(points, width // columns)]
    if not widths:
        return None
    values = np.log1p(np.fmin(np.abs(values), 1000))  # columns differ most in scale; fmin also replaces NaN

    gaps = {apart: np.abs(values[apart:] - values[:-apart]).mean() for apart in (1, columns, *widths)}
    least = min(gaps[width] for width in (columns, *widths))
    # Points of 3 values repeat after 6 as well, so of the periods that fit, the shortest is the width.
    best = min(width for width in (columns, *widths) if gaps[width] <= 1.1 * least)
    if columns % best == 0:
        is_clear = best < columns and gaps[best] < 0.8 * gaps[1]
    else:  # in a merely smooth series, which has no period, neighbours are the most alike
        is_clear = gaps[best] < min(0.8 * gaps[columns], gaps[1])
    return best if is_clear else None


def _alternate_sides(points: Array, period: int) -> bool:
    """Whether the sign of x or y depends on a row's place in each `period` rows. A lidar's lasers all look around."""
    groups = points.reshape(-1, period, points.shape[1])
    some = groups[:: max(1, len(groups) // 256), :, :2]
    shares = (some < 0).mean(axis=0)
    return bool(np.ptp(shares, axis=0).max() > 0.2)
