"""Writes l5kit stores, and samples them by l5kit's rules in plain Python, one row at a time.

A scene is a pair of record arrays, (frames, agents), whose intervals start from 0.
"""

import json
import math

import numcodecs
import numpy as np

SCENE = np.dtype([("frame_index_interval", "<i8", 2), ("host", "<U16"), ("start_time", "<i8"), ("end_time", "<i8")])
FRAME = np.dtype(
    [
        ("timestamp", "<i8"),
        ("agent_index_interval", "<i8", 2),
        ("traffic_light_faces_index_interval", "<i8", 2),
        ("ego_translation", "<f8", 3),
        ("ego_rotation", "<f8", (3, 3)),
    ]
)
AGENT = np.dtype(
    [
        ("centroid", "<f8", 2),
        ("extent", "<f4", 3),
        ("yaw", "<f4"),
        ("velocity", "<f4", 2),
        ("track_id", "<u8"),
        ("label_probabilities", "<f4", 17),
    ]
)
FACE = np.dtype([("face_id", "<U16"), ("traffic_light_id", "<U16"), ("traffic_light_face_status", "<f4", 3)])
BLOSC = numcodecs.Blosc("lz4", 5)


def random_scene(seed, length=40, tracks=6, trouble=0.015):
    """Tracks that now and then vanish, come twice in a frame, turn, grow, shrink, stray or lose their label."""
    rng = np.random.default_rng(seed)
    frames, agents = np.zeros(length, FRAME), []
    offsets, yaws = rng.uniform(-30, 30, (tracks, 2)), rng.uniform(-math.pi, math.pi, tracks)
    for step, frame in enumerate(frames):
        cos, sin = math.cos(3 + step / 50), math.sin(3 + step / 50)
        frame["timestamp"] = 1_570_000_000 * 10**9 + (seed * 1000 + step) * 10**8
        frame["ego_translation"] = 600 - step, -2000 + seed + step / 3, 280
        frame["ego_rotation"] = [[cos, -sin, 0], [sin, cos, 0], [0, 0, 1]]
        start = len(agents)
        for track in rng.permutation(tracks):
            gone, twice, turns, grows, tiny, far, unknown = rng.random(7) < trouble
            yaws[track] = math.remainder(yaws[track] + (0.6 if turns else rng.uniform(0, 0.2)), math.tau)
            labels = np.zeros(17)
            labels[[1, 3, 15]] = (0.5, 0.25, 0.25) if unknown else (0.25, 0.5, 0.25)
            extent = (0.05, 0.05, 1) if tiny else (4.5 * (1.15 if grows else rng.uniform(1, 1.05)), 2, 1.5)
            for copy in range(0 if gone else 1 + twice):
                centroid = frame["ego_translation"][:2] + offsets[track] + rng.normal(size=2) + 90 * far + copy
                agents.append((centroid, extent, yaws[track], (0, 0), track + 1, labels))
        frame["agent_index_interval"] = start, len(agents)
    return frames, np.array(agents, AGENT)


def write_store(path, scenes, compressor=BLOSC, filters=(), chunks=(4, 50, 170)):
    rows, all_frames, frame_count, agent_count = np.zeros(len(scenes), SCENE), [], 0, 0
    for row, (frames, agents) in zip(rows, scenes):
        row["frame_index_interval"] = frame_count, frame_count + len(frames)
        all_frames.append(frames.copy())
        all_frames[-1]["agent_index_interval"] += agent_count
        frame_count, agent_count = frame_count + len(frames), agent_count + len(agents)
    tables = {"scenes": rows, "frames": np.concatenate(all_frames), "agents": np.concatenate([a for _, a in scenes])}
    for (name, records), chunk in zip({**tables, "traffic_light_faces": np.zeros(0, FACE)}.items(), (*chunks, 1)):
        (path / name).mkdir(parents=True, exist_ok=True)
        meta = {
            "zarr_format": 2,
            "shape": [len(records)],
            "chunks": [chunk],
            "dtype": records.dtype.descr,
            "order": "C",
            "fill_value": None,
            "compressor": compressor and compressor.get_config(),
            "filters": [codec.get_config() for codec in filters] or None,
        }
        (path / name / ".zarray").write_text(json.dumps(meta))
        for number, start in enumerate(range(0, len(records), chunk)):
            data = np.zeros(chunk, records.dtype)
            data[: len(records) - start] = records[start : start + chunk]
            for codec in [*filters, *([compressor] if compressor else [])]:
                data = codec.encode(data)
            (path / name / str(number)).write_bytes(bytes(data))
    (path / ".zgroup").write_text('{"zarr_format": 2}')
    return path


def read_scene(path):
    """The scene of a store that has only one, compressed with Blosc."""

    def table(name, dtype):
        files = sorted((path / name).glob("[0-9]*"), key=lambda file: int(file.name))
        records = np.frombuffer(b"".join(BLOSC.decode(file.read_bytes()) for file in files), dtype)
        return records[: json.loads((path / name / ".zarray").read_text())["shape"][0]].copy()

    frames = table("frames", FRAME)
    frames["traffic_light_faces_index_interval"] = 0
    return frames, table("agents", AGENT)


def chosen_agents(scene, before=10, after=1, threshold=0.5):
    """(frame, track) of each agent sample, in the order of the rows."""
    frames, agents = scene
    chains, latest = [], {}
    for step, frame in enumerate(frames):
        for row in range(*frame["agent_index_interval"]):
            agent, track = agents[row], int(agents[row]["track_id"])
            chain = latest.pop(track, None)
            near = math.dist(agent["centroid"], frame["ego_translation"][:2]) < 50
            if not (near and agent["label_probabilities"][3:16].sum() > threshold):
                continue
            if not (chain and chain[-1][1] == step - 1 and _is_smooth(agents[chain[-1][0]], agent)):
                chains.append(chain := [])
            chain.append((row, step, track))
            latest[track] = chain
    return [
        link[1:] for link in sorted(link for chain in chains for link in chain[before : max(len(chain) - after, 0)])
    ]


def _is_smooth(first, second):
    small, large = sorted(agent["extent"][0] * agent["extent"][1] for agent in (first, second))
    turn = abs(math.remainder(second["yaw"] - first["yaw"], math.tau))
    return math.degrees(turn) < 30 and small >= 0.01 and large / small < 1.1


def plain_sample(scene, step, track, back=10, ahead=50):
    """One sample's values. Track -1 is the ego vehicle."""
    frames, agents = scene

    def pose(at):
        if not 0 <= at < len(frames):
            return None
        frame = frames[at]
        if track == -1:
            rotation = frame["ego_rotation"]
            return frame["ego_translation"][:2], math.atan2(rotation[1, 0], rotation[0, 0]), (4.87, 1.85, 1.8)
        present = agents[slice(*frame["agent_index_interval"])]
        found = present[present["track_id"] == track]
        return (found[0]["centroid"], float(found[0]["yaw"]), found[0]["extent"]) if len(found) else None

    centroid, yaw, extent = pose(step)
    sample = {"centroid": centroid, "yaw": yaw, "extent": extent, "frame_index": step, "track_id": track}
    for name, steps in ("history", range(step, step - back - 1, -1)), ("target", range(step + 1, step + ahead + 1)):
        values = np.zeros((len(steps), 4))
        for value, found in zip(values, map(pose, steps)):
            if found:
                offset = complex(*(found[0] - centroid)) * complex(math.cos(yaw), -math.sin(yaw))
                value[:] = offset.real, offset.imag, math.remainder(found[1] - yaw, math.tau), 1
        sample[f"{name}_positions"], sample[f"{name}_yaws"] = values[:, :2], values[:, 2:3]
        sample[f"{name}_availabilities"] = values[:, 3]
    return sample
