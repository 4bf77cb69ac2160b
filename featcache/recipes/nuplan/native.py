"""The arithmetic of the devkit's trajectory and agent builders, quirks included, on whole arrays.

Results are float32, in the frame of the rear axle at the anchor: x ahead, y to the left, headings within ±π.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

import featcache as fc
from featcache.recipes.nuplan.log import OBJECT_TYPES, Log, frame_step


def future(log: Log, anchor: int, poses: int, seconds: float) -> NDArray[np.float32]:
    """(poses, 3): the ego's x, y and heading after the anchor frame."""
    step = int(frame_step(poses, seconds))
    ego = log.ego[anchor : anchor + poses * step + 1 : step, :3]
    if len(ego) <= poses:
        raise fc.Error(f"The log ends after {len(ego) - 1} of {poses} future poses. Set a shorter future_horizon.")
    return finite(_relative(ego[1:], ego[0], 3), "an ego pose")


class History(NamedTuple):
    """T sampled frames, the anchor last."""

    ego: NDArray[np.float32]  # (T, 7) x, y, heading, vx, vy, ax, ay
    objects: NDArray[np.float32]  # (T, N, 8) x, y, heading, vx, vy, yaw rate, length, width
    bounds: list[int]

    def of_type(self, kind: str) -> NDArray[np.float32]:
        at = OBJECT_TYPES.index(kind)
        return finite(self.objects[:, self.bounds[at] : self.bounds[at + 1]].copy(), f"a {kind.lower()} box")


def history(log: Log, anchor: int, poses: int, seconds: float, precise: bool) -> History:
    step = int(frame_step(poses, seconds))
    frames = range(anchor - min(poses, anchor // step) * step, anchor + 1, step)
    if len(frames) < 3:
        raise fc.Error(
            f"The log starts {len(frames) - 1} poses before this scenario, and a history needs 2. "
            "A shorter past_horizon would keep it."
        )
    present = log.boxes(anchor)
    # Going back in time, a track without a box keeps its state from the next later frame.
    latest = np.empty((log.num_tracks, 7))
    states = np.empty((len(frames), len(present.tracks), 7))
    for at in reversed(range(len(frames))):
        boxes = log.boxes(frames[at])
        latest[boxes.tracks] = boxes.states
        states[at] = latest[present.tracks]
    ego = log.ego[frames.start : frames.stop : step]
    if not precise:  # the devkit rounds map coordinates to float32 before it subtracts them
        states, ego = (array.astype(np.float32).astype(np.float64) for array in (states, ego))

    objects = np.empty((*states.shape[:2], 8), np.float32)
    objects[..., :5] = _relative(states, ego[-1], 5)
    interval = int(log.timestamps[anchor] - log.timestamps[frames.start]) * 1e-6 / (len(frames) - 1)
    objects[..., 5] = _yaw_rate(objects[..., 2], interval)
    objects[..., 6:] = states[..., 5:]
    return History(finite(_relative(ego, ego[-1], 7), "an ego pose"), objects, present.bounds)


def _relative(states: NDArray[np.float64], origin: NDArray[np.float64], columns: int) -> NDArray[np.float32]:
    """The first `columns` of (x, y, heading, then pairs such as vx, vy), less the origin's and turned by its heading.

    The devkit treats velocities so too, although a box's is in the map's frame and the ego's in the car's.
    """
    result = states[..., :columns] - origin[:columns]
    turn = np.exp(-1j * origin[2])
    for at in (0, *range(3, columns, 2)):
        result[..., at : at + 2].view(np.complex128)[...] *= turn
    result[..., 2] = _wrapped(result[..., 2])
    return result.astype(np.float32)


def _wrapped(angles: NDArray[np.float64]) -> Any:
    return angles - 2 * np.pi * np.rint(angles / (2 * np.pi))


def _yaw_rate(headings: NDArray[np.float32], interval: float) -> NDArray[np.float64]:
    """Central differences along the first axis. At both ends the devkit does not divide by the interval."""
    turns = _wrapped(np.subtract(headings[1:], headings[:-1], dtype=np.float64))
    return np.concatenate([turns[:1], (turns[:-1] + turns[1:]) / (2 * interval), turns[-1:]])


def finite(values: NDArray[Any], what: str) -> NDArray[Any]:
    if not np.isfinite(values).all():
        raise fc.Error(f"The log has {what} that is missing, NULL or not finite. Copy the log again.")
    return values
