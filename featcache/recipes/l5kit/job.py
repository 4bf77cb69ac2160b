"""Lyft Level 5 prediction: l5kit's agent and ego samples, without l5kit and without rasters."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import numpy as np

import featcache as fc
from featcache.recipes.common.dataset_files import files_below
from featcache.recipes.common.geometry import Array, into_axes, wrap
from featcache.recipes.l5kit.store import FIELDS, ZarrTable

IN_A_TABLE = re.compile(r"(.*)[/\\](?:scenes|frames|agents)[/\\](?:\.zarray|\d+)")
SCENES_PER_INPUT = 10
SAMPLES_AT_ONCE = 512  # small enough for the processor's cache
# l5kit's constants.
AGENT_LABELS = list(range(3, 16))  # car to animal
MAX_DISTANCE, MAX_TURN_DEGREES, MIN_AREA, MAX_AREA_RATIO = 50, 30, 0.01, 1.1
EGO_EXTENT = (4.87, 1.85, 1.8)


class Poses(NamedTuple):
    """The N rows of one scene, in the order of their frames. World coordinates."""

    frame: Array  # (N,), within the scene
    track_id: Array  # (N,)
    centroid: Array  # (N, 2)
    yaw: Array  # (N,)
    extent: Array  # (N, 3)


@dataclass
class L5kit(fc.Job):
    """Lyft Level 5 prediction: the samples of l5kit's AgentDataset or EgoDataset, in their order, without rasters.

    Inputs are Zarr stores such as `train.zarr`, or folders that hold them; each is cut into ranges of 10 scenes.
    A key is `<store>/<scene>/<frame>/<track id or ego>`. Positions (m) and yaws (rad) are relative to the
    sample's current pose: x ahead, y left.
    """

    kind: Literal["agent", "ego"] = field(default="agent", metadata={"help": "Whose samples to build."})
    history_num_frames: int = field(default=10, metadata={"help": "Frames before the current one, at 10 Hz."})
    future_num_frames: int = field(default=50, metadata={"help": "Frames after the current one."})
    min_frame_history: int = field(default=10, metadata={"help": "Frames an agent must be well tracked before."})
    min_frame_future: int = field(default=1, metadata={"help": "Frames an agent must be well tracked after."})
    filter_agents_threshold: float = field(
        default=0.5, metadata={"help": "The probability of being a road user that an agent must exceed."}
    )

    version = 1
    fetch = False  # a range of scenes needs a few chunks of a huge store

    def __post_init__(self) -> None:
        if self.kind not in ("agent", "ego"):
            raise fc.UsageError(f"kind is {self.kind!r}. Give agent or ego.")
        for name in ("history_num_frames", "future_num_frames", "min_frame_history", "min_frame_future"):
            if getattr(self, name) < 0:
                raise fc.UsageError(f"{name} counts frames, so it cannot be {getattr(self, name)}.")
        if self.min_frame_history == self.min_frame_future == 0:
            raise fc.UsageError(
                "Set min_frame_history or min_frame_future to 1 or more. With both at 0, every row would become a "
                "sample, even one that the filters reject."
            )
        if not 0 <= self.filter_agents_threshold < 1:
            raise fc.UsageError(f"filter_agents_threshold must be in [0, 1); got {self.filter_agents_threshold}.")

    def expand(self, path: str) -> Iterator[tuple[str, str]]:
        stores = {match[1] for match in map(IN_A_TABLE.fullmatch, files_below(path)) if match}
        # An input's path is the `scenes` table: the store's own folder changes when l5kit saves a mask in it.
        for store in sorted(stores):
            for first in range(0, ZarrTable(store, "scenes").length, SCENES_PER_INPUT):
                yield f"{store}/scenes", f"{first}-{first + SCENES_PER_INPUT - 1}"

    def companions(self, path: str) -> list[str]:
        return [f"{os.path.dirname(path)}/{name}" for name in ("frames", "agents")]

    def samples(self, item: tuple[str, str]) -> Iterator[fc.Sample]:
        store, (first, last) = os.path.dirname(item[0]), map(int, item[1].split("-"))
        name = os.path.basename(store).removesuffix(".zarr")
        all_scenes, all_frames, all_agents = (ZarrTable(store, table) for table in FIELDS)
        scenes = all_scenes.rows(first, min(last + 1, all_scenes.length))
        for scene, (start, stop) in enumerate(scenes["frame_index_interval"].tolist(), first):
            frames = all_frames.rows(start, stop)
            if not len(frames):
                continue
            poses, chosen = _ego(frames) if self.kind == "ego" else self._agents(frames, all_agents)
            for values in self._values(poses, chosen, frames["timestamp"]):
                frame, track = values["frame_index"], values["track_id"]
                key = f"{name}/{scene}/{frame}/{'ego' if self.kind == 'ego' else track}"
                yield fc.Sample(key, values, {"scene_index": scene, "frame_index": frame, "track_id": track})

    def _agents(self, frames: Array, table: ZarrTable) -> tuple[Poses, Array]:
        """A scene's agents, and the rows among them that l5kit's `select_agents` makes samples of."""
        if table.dtype["label_probabilities"].shape < (AGENT_LABELS[-1] + 1,):
            raise fc.Error(
                f"{table.path} has fewer labels than Lyft's 17, so it was converted from another dataset, and the "
                "recipe cannot tell its road users. Convert it with Lyft's labels, or add --set kind=ego."
            )
        starts, stops = frames["agent_index_interval"].T
        if (starts[1:] != stops[:-1]).any() or (stops < starts).any():
            raise fc.Error(f"The frames' intervals in {table.path} do not follow one another. Unpack the store again.")
        agents = table.rows(int(starts[0]), int(stops[-1]))
        frame = np.repeat(np.arange(len(frames)), stops - starts)
        track, yaw, extent = agents["track_id"].astype(np.int64), agents["yaw"], agents["extent"]
        good = agents["label_probabilities"][:, AGENT_LABELS].sum(axis=1) > self.filter_agents_threshold
        good &= np.linalg.norm(agents["centroid"] - frames["ego_translation"][frame, :2], axis=1) < MAX_DISTANCE

        # With the rows sorted by track, a chain is a run of rows of which each follows smoothly on the last.
        order = np.argsort(track, kind="stable")
        a, b = order[:-1], order[1:]
        area = extent[:, 0] * extent[:, 1]
        small, large = np.minimum(area[a], area[b]), np.maximum(area[a], area[b])
        linked = good[a] & good[b] & (track[a] == track[b]) & (frame[a] + 1 == frame[b])
        # l5kit subtracts and divides in float32 but compares in float64, which decides the cases on the edge.
        linked &= np.abs(wrap((yaw[b] - yaw[a]).astype(float))) * 180 / np.pi < MAX_TURN_DEGREES
        with np.errstate(divide="ignore", invalid="ignore"):
            linked &= (small.astype(float) >= MIN_AREA) & ((large / small).astype(float) < MAX_AREA_RATIO)
        edges = np.concatenate([[0], np.flatnonzero(~linked) + 1, [len(order)]])
        place, lengths = np.arange(len(order)), np.diff(edges)
        before, after = place - np.repeat(edges[:-1], lengths), np.repeat(edges[1:], lengths) - place - 1
        chosen = np.sort(order[(before >= self.min_frame_history) & (after >= self.min_frame_future)])
        return Poses(frame, track, agents["centroid"], yaw.astype(float), extent), chosen

    def _values(self, poses: Poses, chosen: Array, timestamps: Array) -> Iterator[dict[str, object]]:
        """The features of the `chosen` rows. History starts with the current frame and goes back."""
        back, ahead = self.history_num_frames, self.future_num_frames
        steps = back + np.concatenate([-np.arange(back + 1), np.arange(1, ahead + 1)])
        # The row of each chosen track in each frame, or -1. If a frame holds a track twice, l5kit takes the first.
        tracks = np.unique(poses.track_id[chosen])
        row_at = np.full((len(tracks), back + len(timestamps) + ahead), -1)
        rows = np.flatnonzero(np.isin(poses.track_id, tracks))
        cells = np.searchsorted(tracks, poses.track_id[rows]) * row_at.shape[1] + back + poses.frame[rows]
        cells, firsts = np.unique(cells, return_index=True)
        row_at.flat[cells] = rows[firsts]

        for start in range(0, len(chosen), SAMPLES_AT_ONCE):
            now = chosen[start : start + SAMPLES_AT_ONCE]
            frame, track = poses.frame[now], poses.track_id[now]
            window = row_at[np.searchsorted(tracks, track)[:, None], frame[:, None] + steps]
            seen, absent = (window >= 0).astype(np.float32), window < 0
            current = window[:, 0]
            centroid, yaw, extent = poses.centroid[current], poses.yaw[current], poses.extent[current]
            positions = into_axes(poses.centroid[window] - centroid[:, None], yaw[:, None]).astype(np.float32)
            yaws = wrap(poses.yaw[window] - yaw[:, None]).astype(np.float32)[..., None]
            positions[absent] = yaws[absent] = 0
            columns = {
                "history_positions": positions[:, : back + 1],
                "history_yaws": yaws[:, : back + 1],
                "history_availabilities": seen[:, : back + 1],
                "target_positions": positions[:, back + 1 :],
                "target_yaws": yaws[:, back + 1 :],
                "target_availabilities": seen[:, back + 1 :],
                "centroid": centroid,
                "yaw": yaw.tolist(),
                "extent": extent,
                "track_id": track.tolist(),
                "frame_index": frame.tolist(),
                "timestamp": timestamps[frame].tolist(),
            }
            for values in zip(*columns.values()):
                yield dict(zip(columns, values))


def _ego(frames: Array) -> tuple[Poses, Array]:
    """The ego vehicle as one track, of which every row is a sample."""
    every, rotation = np.arange(len(frames)), frames["ego_rotation"]
    yaw = np.arctan2(rotation[:, 1, 0], rotation[:, 0, 0])
    extent = np.tile(EGO_EXTENT, (len(frames), 1))
    return Poses(every, np.full(len(frames), -1), frames["ego_translation"][:, :2], yaw, extent), every
