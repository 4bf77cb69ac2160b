"""The filters on the ego's motion, for all scenarios of a log at once."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from featcache.recipes.nuplan.filters.windows import FrameRanges
from featcache.recipes.nuplan.log import AXLE_TO_CENTRE, FRAME_SECONDS, Log, frame_step


def _futures(log: Log, ranges: FrameRanges) -> Iterator[NDArray[np.int64]]:
    """Every scenario's first, second... future pose, as a frame. A future that has ended repeats its last frame."""
    final = len(log.timestamps) - 1
    frames = np.minimum(ranges.first, final)
    last = np.maximum(ranges.first + (ranges.stop - 1 - ranges.first) // ranges.step * ranges.step, 0)
    seconds = log.timestamps * 1e-6
    # The devkit's own roundings, since they decide how many poses there are.
    duration = ((seconds[last] - seconds[frames]) * 1_000_000).astype(np.int64) / 1e6
    poses = (duration / (FRAME_SECONDS / ranges.ratio)).astype(np.int64)
    step = frame_step(np.maximum(poses, 1), duration)
    for pose in range(poses.max(initial=0)):
        frames = np.where((pose < poses) & (frames + step <= final), frames + step, frames)
        yield frames


def path_length(log: Log, ranges: FrameRanges) -> NDArray[np.float64]:
    """Metres that the car's centre covers from each scenario's first future pose to its last."""
    x, y, heading = log.ego[:, :3].T
    centre = x + 1j * y + AXLE_TO_CENTRE * np.exp(1j * heading)
    length, before = np.zeros(len(ranges.first)), None
    for frames in _futures(log, ranges):
        if before is not None:
            length += np.abs(centre[frames] - centre[before])
        before = frames
    return length


def speed_edges(
    log: Log, ranges: FrameRanges, threshold: float, noise: float
) -> tuple[NDArray[np.bool_], NDArray[np.bool_]]:
    """Whether each scenario's speed rises above `threshold`, and whether it falls to it, by more than `noise`. m/s."""
    speeds = np.hypot(log.ego[:, 3], log.ego[:, 4])
    high = low = speeds.take(ranges.first, mode="clip")
    starts, stops = np.zeros((2, len(high)), bool)
    for frames in _futures(log, ranges):
        speed = speeds[frames]
        rises, falls = speed > high, speed < low
        high, low = np.maximum(high, speed), np.minimum(low, speed)
        edge = (rises | falls) & (high > threshold) & (low <= threshold) & (high - low > noise)
        starts |= edge & rises
        stops |= edge & falls
        high, low = np.where(edge, speed, high), np.where(edge, speed, low)
    return starts, stops
