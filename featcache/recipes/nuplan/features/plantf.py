"""planTF's NuplanFeatureBuilder: the nearest tracks with their futures, and the map as lines of 20 points."""

from __future__ import annotations

import cmath
import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

import featcache as fc
from featcache.recipes.nuplan.features.plantf_map import map_part
from featcache.recipes.nuplan.features.route import corrected_route, wrapped
from featcache.recipes.nuplan.features.scene import MapScene, check_radius, pairs
from featcache.recipes.nuplan.log import AXLE_TO_CENTRE, FRAME_SECONDS, MOVING_TYPES, frame_step
from featcache.recipes.nuplan.native import finite

_EGO_WIDTH_AND_LENGTH = (2.297, 5.176)  # metres
_WHEEL_BASE = 3.089
# planTF has these two written in, whatever its settings are.
_HISTORY_STEPS = 21
_STEP_SECONDS = 0.1


@dataclass(frozen=True)
class PlanTFSettings:
    radius: float
    max_agents: int
    history_horizon: float
    future_horizon: float
    sample_interval: float
    float32: bool

    def __post_init__(self) -> None:
        check_radius("plantf_radius", self.radius)
        if self.max_agents < 0:
            raise fc.UsageError(f"plantf_max_agents should be 0 or more; got {self.max_agents}.")
        if not FRAME_SECONDS <= self.sample_interval < math.inf:
            raise fc.UsageError(f"plantf_sample_interval should be 0.05 s or more; got {self.sample_interval}.")
        for side, seconds in (("history", self.history_horizon), ("future", self.future_horizon)):
            if not self.sample_interval <= seconds < math.inf:
                raise fc.UsageError(f"plantf_{side}_horizon should be {self.sample_interval} s or more; got {seconds}.")
        if (
            steps := len(self._offsets(self.history_horizon)) + 1 + len(self._offsets(self.future_horizon))
        ) < _HISTORY_STEPS:
            raise fc.UsageError(f"planTF needs {_HISTORY_STEPS} steps or more, and these plantf horizons give {steps}.")

    def _offsets(self, seconds: float) -> range:
        """The sampled frames, counted from the present."""
        poses = int(seconds / self.sample_interval)
        step = int(frame_step(poses, seconds))
        return range(step, poses * step + 1, step)

    def compute(self, scene: MapScene) -> dict[str, Any]:
        route = corrected_route(scene)
        past = [scene.anchor - offset for offset in reversed(self._offsets(self.history_horizon))]
        future = [scene.anchor + offset for offset in self._offsets(self.future_horizon)]
        if past[0] < 0:
            raise fc.Error("The log starts within this scenario's history. Set a shorter plantf_history_horizon.")
        if future[-1] >= len(scene.log.tokens):
            raise fc.Error("The log ends within this scenario's future. Set a shorter plantf_future_horizon.")
        frames = [*past, scene.anchor, *future]
        ego = finite(scene.log.ego[frames], "an ego pose")
        centre = scene.axle + cmath.rect(AXLE_TO_CENTRE, scene.heading)
        feature = {
            "current_state": np.array(_current_state(ego[len(past) - 1], ego[len(past)]), np.float64),
            "agent": _agent_part(scene, ego, *_tracks(scene, frames, centre, self.max_agents)),
            "map": map_part(scene, route, centre, self.radius),
        }
        if self.float32:
            feature = _as_float32(feature)
        origin = np.array([scene.axle.real, scene.axle.imag])  # float32 would move it by up to 0.25 m
        return {**feature, "origin": origin, "angle": (np.float32 if self.float32 else np.float64)(scene.heading)}


def _as_float32(value: Any) -> Any:
    """In steps of 2^-16, as float32 has from 128 m on. Finer steps in small numbers would take a seventh more disk."""
    if isinstance(value, dict):
        return {name: _as_float32(part) for name, part in value.items()}
    if value.dtype != np.float64:
        return value
    steps = value * 2.0**16
    rounded = np.rint(steps, out=steps).astype(np.float32)
    rounded *= np.float32(2.0**-16)
    return rounded


def _current_state(before: NDArray[np.float64], now: NDArray[np.float64]) -> list[float]:
    """0, 0, 0, vx, ax, steering angle and yaw rate."""
    _, _, heading, speed, _, acceleration, _ = now.tolist()
    if abs(speed) < 0.2:
        return [0, 0, 0, speed, acceleration, 0, 0]
    yaw_rate = wrapped(heading - before[2]) / _STEP_SECONDS
    steering = math.atan(yaw_rate * _WHEEL_BASE / abs(speed))
    return [0, 0, 0, speed, acceleration, steering, min(max(yaw_rate, -0.95), 0.95)]


def _tracks(
    scene: MapScene, frames: list[int], centre: complex, most: int
) -> tuple[NDArray[np.float64], NDArray[np.bool_], NDArray[np.int8]]:
    """The nearest agents' states (1 + N, T, 7), whether each is present, and their categories. Row 0 is for the ego."""
    log = scene.log
    present = log.boxes(scene.anchor)
    x, y = finite(present.states[: present.bounds[MOVING_TYPES], :2], "a box").T
    nearest = np.sqrt((x - centre.real) ** 2 + (y - centre.imag) ** 2).argsort()[:most]
    categories = np.zeros(1 + len(nearest), np.int8)
    categories[1:] = np.searchsorted(present.bounds, nearest, side="right")
    places = np.zeros(log.num_tracks, np.intp)
    places[present.tracks[nearest]] = np.arange(1, len(categories))

    boxes = log.follow(present.tracks[nearest], frames)
    cells = places[boxes.tracks] * len(frames) + boxes.steps
    states = np.zeros((len(categories), len(frames), 7))
    states.reshape(-1, 7)[cells] = finite(boxes.states, "a box")
    valid = np.zeros(states.shape[:2], bool)
    valid.reshape(-1)[cells] = True
    return states, valid, categories


def _agent_part(
    scene: MapScene,
    ego: NDArray[np.float64],
    states: NDArray[np.float64],
    valid: NDArray[np.bool_],
    categories: NDArray[np.int8],
) -> dict[str, Any]:
    """An absent step is zero in the map's frame, and so far away in the ego's."""
    valid[0] = True
    states[0, :, :5] = ego[:, :5]
    states[0, :, [6, 5]] = np.array(_EGO_WIDTH_AND_LENGTH)[:, None]
    position, velocity = (np.ascontiguousarray(states[..., at : at + 2]).view(np.complex128)[..., 0] for at in (0, 3))
    velocity[0] *= np.exp(1j * ego[:, 2])  # the log has the ego's in the car's frame
    position = pairs(scene.local(position))
    heading = states[..., 2] - scene.heading
    poses = np.concatenate([position, heading[..., None]], axis=-1)
    target = poses[:, _HISTORY_STEPS:] - poses[:, _HISTORY_STEPS - 1, None]
    target[~valid[:, _HISTORY_STEPS:]] = 0
    return {
        "position": position,
        "heading": heading,
        "velocity": pairs(velocity * scene.turn),
        "shape": states[..., 6:4:-1].copy(),
        "category": categories,
        "valid_mask": valid,
        "target": target,
    }
