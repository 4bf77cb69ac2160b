"""One nuPlan log, opened read-only and read into arrays. A frame is a row of `lidar_pc`, numbered in time order."""

from __future__ import annotations

import os
import re
import sqlite3
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple, Union

import numpy as np
from numpy.typing import NDArray

import featcache as fc
from featcache.recipes.nuplan.database import open_read_only

FRAME_SECONDS = 0.05
AXLE_TO_CENTRE = 1.461  # metres, on nuPlan's Chrysler Pacifica
LIGHTS = ("green", "yellow", "red", "unknown")
OBJECT_TYPES = ("VEHICLE", "PEDESTRIAN", "BICYCLE", "TRAFFIC_CONE", "BARRIER", "CZONE_SIGN", "GENERIC_OBJECT")
MOVING_TYPES = 3  # the first ones; the devkit gives the rest no velocity
_TABLES = {"log", "lidar", "lidar_pc", "ego_pose", "scene", "scenario_tag", "lidar_box", "track", "category"}
_KEPT_FRAMES = 512  # more than any history, so a pass through the log reads each frame's boxes once
_DENSE_FRAMES = 40  # for scenarios at most this far apart, it pays to read whole frames and keep them for the next

Route = tuple[Union[int, str], ...]  # ids of roadblocks; one that is no number stays text, and is on no map


class Boxes(NamedTuple):
    """One frame's boxes by type, and within a type in the table's order."""

    tracks: NDArray[np.intp]  # (N,) each box's track number
    states: NDArray[np.float64]  # (N, 7) x, y, heading, vx, vy, length, width; in the map's frame
    bounds: list[int]  # OBJECT_TYPES[i] has the rows bounds[i]:bounds[i + 1]


class TrackBoxes(NamedTuple):
    tracks: NDArray[np.intp]  # (N,)
    steps: NDArray[np.intp]  # (N,) places among the frames that were asked for
    states: NDArray[np.float64]  # (N, 7), as in Boxes


class Log:
    def __init__(self, path: str) -> None:
        self.path = path
        self.name = log_name(path)
        self._boxes: OrderedDict[int, Boxes] = OrderedDict()
        self._indexed: set[tuple[str, str]] = set()
        self._private = False
        self._followed: int | None = None  # the first frame of the last call of `follow`
        self.db = open_read_only(path, os.path.basename(path), "log", "Leave it out of --inputs.")
        try:
            self._read_frames()
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        self.db.close()

    def query(self, sql: str, *parameters: Any) -> list[Any]:
        try:
            return self.db.execute(sql, parameters).fetchall()
        except sqlite3.DatabaseError as error:
            raise self.damaged(str(error)) from error

    def damaged(self, cause: str) -> fc.Error:
        return fc.Error(f"{self.name}.db is damaged or no nuPlan log: {cause}. Copy it again, or leave it out.")

    def _read_frames(self) -> None:
        missing = _TABLES - {name for (name,) in self.query("SELECT name FROM sqlite_master")}
        if missing:
            raise self.damaged(f"it lacks the tables {', '.join(sorted(missing))}")
        lidars = self.query(
            "SELECT lidar.token, map_version FROM lidar JOIN log ON log.token = log_token"
            " WHERE channel = 'MergedPointCloud'"
        )
        if len(lidars) != 1:
            raise self.damaged(f"it has {len(lidars)} MergedPointCloud lidars, not one")
        self._lidar, self.map_name = lidars[0]
        frames = self.query(
            "SELECT token, timestamp, scene_token, ego_pose_token FROM lidar_pc WHERE lidar_token = ?"
            " ORDER BY timestamp",
            self._lidar,
        )
        if not all(type(token) is bytes and len(token) == 8 and type(time) is int for token, time, _, _ in frames):
            raise self.damaged("a frame lacks an 8-byte token or an integer timestamp")
        self.tokens: list[str] = [frame[0].hex() for frame in frames]
        self.timestamps: NDArray[np.int64] = np.array([frame[1] for frame in frames], np.int64)  # Unix microseconds
        self._scenes = [frame[2] for frame in frames]
        self._poses = [frame[3] for frame in frames]

    def scenario_frames(self) -> dict[int, bool]:
        """The frames outside the first two and last two scenes, and for each whether its scene's goal exists."""
        scenes = self.query(
            "SELECT scene.token, ego_pose.token IS NOT NULL FROM scene"
            " LEFT JOIN ego_pose ON ego_pose.token = goal_ego_pose_token ORDER BY name"
        )
        has_goal = dict(scenes[2:-2])
        return {frame: bool(has_goal[scene]) for frame, scene in enumerate(self._scenes) if scene in has_goal}

    def scenario_tags(self) -> Mapping[str, list[str]]:
        """The scenario types of each tagged frame, by token."""
        tags: dict[str, list[str]] = {}
        for token, kind in self.query("SELECT lower(hex(lidar_pc_token)), type FROM scenario_tag WHERE type NOT NULL"):
            tags.setdefault(token, []).append(kind)
        return tags

    def route(self, frame: int) -> Route:
        """That of the frame's scene. As in the devkit, an empty one is a single unknown id."""
        return self._routes[self._scenes[frame]]

    @cached_property
    def _routes(self) -> dict[bytes, Route]:
        rows = self.query("SELECT token, CAST(ifnull(roadblock_ids, '') AS TEXT) FROM scene")
        return {scene: tuple(map(_block_id, text.split(" "))) for scene, text in rows}

    def lights(self, frame: int) -> list[tuple[int, int]]:
        """Each of the frame's traffic lights, in the table's order: its lane connector's id and its place in LIGHTS."""
        self.ensure_indexes([("traffic_light_status", "lidar_pc_token")])
        rows = self.query(
            "SELECT lane_connector_id, status FROM traffic_light_status WHERE lidar_pc_token = ? ORDER BY rowid",
            bytes.fromhex(self.tokens[frame]),
        )
        return [(lane, LIGHTS.index(status if status in LIGHTS else "unknown")) for lane, status in rows]

    @cached_property
    def ego(self) -> NDArray[np.float64]:
        """(frames, 7): the rear axle's x, y and heading in the map's frame; vx, vy, ax, ay in the car's."""
        rows = self.query("SELECT token, x, y, qw, qx, qy, qz, vx, vy, acceleration_x, acceleration_y FROM ego_pose")
        by_token = {row[0]: row[1:] for row in rows}
        poses = np.array([by_token.get(token, (None,) * 10) for token in self._poses], np.float64).reshape(-1, 10)
        w, x, y, z = (poses[:, 2:6] / np.linalg.norm(poses[:, 2:6], axis=1, keepdims=True)).T
        # The usual formula adds x * y. pyquaternion, which the devkit uses, subtracts it.
        heading = np.arctan2(2 * (w * z - x * y), 1 - 2 * (y * y + z * z))
        return np.column_stack([poses[:, :2], heading, poses[:, 6:]])

    @cached_property
    def _tracks(self) -> tuple[NDArray[np.float64], NDArray[np.intp]]:
        """Each track's rowid, ascending, and its place in OBJECT_TYPES."""
        rows = self.query(
            "SELECT track.rowid, upper(name) FROM track LEFT JOIN category ON category.token = category_token"
            " ORDER BY track.rowid"
        )
        unknown = {str(name).lower() for _, name in rows if name not in OBJECT_TYPES}
        if unknown:
            raise self.damaged(f"it has tracks of the unknown category {min(unknown)}")
        kinds = [OBJECT_TYPES.index(name) for _, name in rows]
        return np.array([rowid for rowid, _ in rows], np.float64), np.array(kinds, np.intp)

    @property
    def num_tracks(self) -> int:
        return len(self._tracks[0])

    def boxes(self, frame: int) -> Boxes:
        """Read when first asked for, so a thinned selection reads little and memory does not grow with the log."""
        if frame not in self._boxes:
            if len(self._boxes) >= _KEPT_FRAMES:
                self._boxes.popitem(last=False)
            self._boxes[frame] = self._read_boxes(frame)
        return self._boxes[frame]

    def _read_boxes(self, frame: int) -> Boxes:
        self.ensure_indexes([("lidar_box", "lidar_pc_token")])
        rows = self.query(
            "SELECT track.rowid, x, y, yaw, vx, vy, box.length, box.width FROM lidar_box AS box"
            " CROSS JOIN track ON track.token = track_token WHERE lidar_pc_token = ? ORDER BY box.rowid",
            bytes.fromhex(self.tokens[frame]),
        )
        table = np.array(rows, np.float64).reshape(-1, 8)
        rowids, kinds = self._tracks
        tracks = rowids.searchsorted(table[:, 0])
        order = kinds[tracks].argsort(kind="stable")
        tracks, states = tracks[order], table[order, 1:]
        bounds = kinds[tracks].searchsorted(np.arange(len(OBJECT_TYPES) + 1)).tolist()
        states[bounds[MOVING_TYPES] :, 3:5] = 0
        return Boxes(tracks, states, bounds)

    def follow(self, tracks: NDArray[np.intp], frames: Sequence[int]) -> TrackBoxes:
        """The boxes of some moving tracks in these frames."""
        is_sparse = self._followed is None or abs(frames[0] - self._followed) > _DENSE_FRAMES
        self._followed = frames[0]
        if is_sparse:
            return self._read_track_boxes(tracks, frames)
        boxes = [self.boxes(frame) for frame in frames]
        is_wanted = np.zeros(self.num_tracks, bool)
        is_wanted[tracks] = True
        found = np.concatenate([some.tracks for some in boxes])
        rows = np.flatnonzero(is_wanted[found])
        steps = np.arange(len(frames)).repeat([len(some.tracks) for some in boxes])
        return TrackBoxes(found[rows], steps[rows], np.concatenate([some.states for some in boxes]).take(rows, axis=0))

    def _read_track_boxes(self, tracks: NDArray[np.intp], frames: Sequence[int]) -> TrackBoxes:
        self.ensure_indexes([("lidar_box", "lidar_pc_token")])
        rowids = self._tracks[0]
        steps = ", ".join(f"({step}, x'{self.tokens[frame]}')" for step, frame in enumerate(frames))
        wanted = ", ".join(map(str, rowids[tracks].astype(np.int64).tolist()))
        rows = self.query(  # the + keeps SQLite from going by an index of track tokens
            f"WITH step(number, token) AS (VALUES {steps})"
            " SELECT track.rowid, number, x, y, yaw, vx, vy, box.length, box.width FROM step"
            " CROSS JOIN lidar_box AS box ON lidar_pc_token = step.token CROSS JOIN track ON track.token = track_token"
            f" WHERE +track_token IN (SELECT token FROM track WHERE rowid IN ({wanted})) ORDER BY box.rowid"
        )
        table = np.array(rows, np.float64).reshape(-1, 9)
        return TrackBoxes(rowids.searchsorted(table[:, 0]), table[:, 1].astype(np.intp), table[:, 2:])

    def ensure_indexes(self, columns: Sequence[tuple[str, str]]) -> None:
        """Make look-ups by each (table, column) fast. If the log lacks an index, go on with a private copy of it."""
        for table, column in columns:
            if (table, column) in self._indexed:
                continue
            if not self.query(
                "SELECT 1 FROM pragma_index_list(?) AS i, pragma_index_info(i.name) AS c"
                " WHERE c.seqno = 0 AND c.name = ? AND NOT i.partial",
                table,
                column,
            ):
                self._add_index(table, column)
            self._indexed.add((table, column))

    def _add_index(self, table: str, column: str) -> None:
        try:
            if not self._private:
                # A nameless temporary file, which the system frees even if this process is killed.
                copy = sqlite3.connect("", isolation_level=None)
                self.db.backup(copy)
                self.db.close()
                self.db, self._private = copy, True
            self.db.execute(f"CREATE INDEX featcache_{table}_{column} ON {table} ({column})")
        except sqlite3.OperationalError as error:
            raise fc.Error(
                f"Could not index a temporary copy of {self.name}.db: {error}. "
                "If the temporary folder is full, point TMPDIR at one with room for a log per worker."
            ) from error
        except sqlite3.DatabaseError as error:
            raise self.damaged(str(error)) from error


def log_name(path: str) -> str:
    return os.path.basename(path).removesuffix(".db")


def _block_id(text: str) -> int | str:
    """The devkit compares ids as text, so 007 is not 7."""
    return int(text) if re.fullmatch("0|-?[1-9][0-9]{0,17}", text) else text


def frame_step(poses: Any, seconds: Any) -> Any:
    """How many frames lie between the devkit's `poses` samples over `seconds`. It counts rows, not time."""
    return (np.int64(seconds / FRAME_SECONDS) + 1) // poses
