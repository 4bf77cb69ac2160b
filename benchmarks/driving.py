"""The driving recipes on one core: `l5kit` against l5kit's own sampling, the object database against a per-box test.

The real files are read from $FEATCACHE_TEST_DATA (default ../shared) and repeated; without them, made-up ones are used.
l5kit 1.5.0 needs numpy 1.23 and zarr 2, so `make bench` gives it an environment of its own, .venv-l5kit.
Name another one's Python with --l5kit-python. Without it, the baseline is a plain Python loop over a scene in memory.
"""

from __future__ import annotations

import itertools
import os
import shutil
import subprocess
import time
from pathlib import Path
from typing import Callable

import numpy as np

import featcache as fc
from benchmarks.report import (
    ROOT,
    Target,
    arguments,
    comparisons,
    interleave,
    log,
    number,
    seconds,
    targets,
    work_folder,
)
from featcache.recipes.kitti import Kitti
from tests.recipes.l5kit import l5kit_stores
from tests.recipes.lidar import lidar_files

DATA = (ROOT / os.environ.get("FEATCACHE_TEST_DATA", "../shared") / "data").resolve()
Inside = Callable[[np.ndarray, np.ndarray, float], np.ndarray]
COMPARED = [f"{part}_{name}" for part in ("history", "target") for name in ("positions", "yaws", "availabilities")]


def build_seconds(job: object, inputs: Path, out: Path) -> float:
    """A whole build with one worker: its start, the samples, the shards and the index."""
    shutil.rmtree(out, ignore_errors=True)
    return seconds(lambda: fc.build(job, out, inputs=inputs, workers=1))


def rate(name: str, count: int, baseline: float, ours: float, at_least: float | None) -> Target:
    return Target(name, number(count / baseline), number(count / ours), baseline / ours, at_least=at_least)


def l5kit(folder: Path, python: str | None, quick: bool) -> list[Target]:
    real = (DATA / "l5kit").is_dir()
    if real:
        scene = l5kit_stores.read_scene(DATA / "l5kit/single_scene.zarr")
    else:
        scene = l5kit_stores.random_scene(0, length=248, tracks=20)
    chunks, count = (10_000, 10_000, 20_000), 100 if quick else 1000  # l5kit's chunk sizes
    if python:
        store = l5kit_stores.write_store(folder / "one.zarr", [scene], chunks=chunks)
        script = Path(__file__).with_name("l5kit_baseline.py")
        result = subprocess.run([python, script, store, str(count), folder / "own.npz"], capture_output=True, text=True)
        if result.returncode:
            raise SystemExit(f"l5kit's sampling failed under {python}:\n{result.stderr}")
        expected = dict(np.load(folder / "own.npz"))
        baseline = float(expected["seconds"])
    else:
        chosen, start = l5kit_stores.chosen_agents(scene)[:count], time.process_time()
        samples = [l5kit_stores.plain_sample(scene, *agent) for agent in chosen]
        baseline = time.process_time() - start
        expected = {name: np.array([sample[name] for sample in samples]) for name in COMPARED}

    store = l5kit_stores.write_store(folder / "many.zarr", [scene] * (3 if quick else 100), chunks=chunks)
    ours = build_seconds("l5kit", store, folder / "l5kit")
    ds = fc.open(folder / "l5kit")
    count = len(expected[COMPARED[0]])
    for name in COMPARED:
        np.testing.assert_allclose([ds[index][name] for index in range(count)], expected[name], atol=1e-5, rtol=0)
    against = "l5kit's AgentDataset, storing nothing" if python else "a plain Python loop, not l5kit"
    name = f"`l5kit` build, {len(ds):,} {'real' if real else 'made-up'} samples, against {against}: samples/s"
    return [rate(name, len(ds), baseline * len(ds) / count, ours, 20 if python else None)]


def matrix_inside(points: np.ndarray, box: np.ndarray, margin: float) -> np.ndarray:
    """The per-box test as it is usually written: shift the scan, rotate it, and compare with the half sizes."""
    cos, sin = np.cos(box[6]), np.sin(box[6])
    local = (points[:, :3] - box[:3]) @ np.float32([[cos, -sin, 0], [sin, cos, 0], [0, 0, 1]])
    return (np.abs(local) <= box[3:6] / 2 + np.float32([margin, margin, 0])).all(axis=1)


def plain_objects(scan: Path, inside: Inside) -> list[np.ndarray]:
    """A frame's objects the plain way: every box is tested against the whole scan, in float32."""
    points = np.fromfile(scan, np.float32).reshape(-1, 4)
    calib, labels = ((scan.parents[1] / name / f"{scan.stem}.txt").read_text() for name in ("calib", "label_2"))
    matrices = {line.split(":")[0]: np.array(line.split()[1:], float) for line in calib.splitlines()}
    to_camera = matrices["R0_rect"].reshape(3, 3) @ matrices["Tr_velo_to_cam"].reshape(3, 4)
    objects = []
    for name, *fields in map(str.split, labels.splitlines()):
        if name != "DontCare":
            height, width, length, *bottom, turn = map(float, fields[7:14])
            x, y, z = np.linalg.solve(to_camera[:, :3], bottom - to_camera[:, 3])
            box = np.float32([x, y, z + height / 2, length, width, height, -turn - np.pi / 2])
            objects.append(points[inside(points, box, 0.01)])
    return objects


def repeat_frames(source: Path, folder: Path, count: int) -> list[Path]:
    """`count` frames that link to those of `source` in turn, so that all are read from the page cache."""
    for name in "velodyne", "calib", "label_2":
        files = sorted((source / name).iterdir())
        (folder / name).mkdir(parents=True)
        for frame in range(count):
            file = files[frame % len(files)]
            (folder / name / f"{frame:06}{file.suffix}").symlink_to(file)
    return sorted((folder / "velodyne").iterdir())


def object_database(source: Path, folder: Path, what: str, frames: int, rounds: int) -> list[Target]:
    scans, job = repeat_frames(source, folder / "frames", frames), Kitti(objects=True)
    some = scans[: max(3, frames // 150 * 3)]  # the baselines have no cost of starting, so a part gives their rate

    def plain_database(inside: Inside) -> float:
        """Seconds a frame, with a file for each object, as OpenPCDet stores them."""
        shutil.rmtree(folder / "plain", ignore_errors=True)
        (folder / "plain").mkdir()
        start = time.perf_counter()
        for scan in some:
            for box, points in enumerate(plain_objects(scan, inside)):
                points.tofile(folder / f"plain/{scan.stem}_{box}.bin")
        return (time.perf_counter() - start) / len(some)

    tuned = lidar_files.plain_inside
    times = interleave(
        {
            "plain": lambda: plain_database(matrix_inside),
            "tuned": lambda: plain_database(tuned),
            "build": lambda: build_seconds(job, folder / "frames", folder / "cache") / frames,
            "tuned, unstored": lambda: seconds(lambda: [plain_objects(scan, tuned) for scan in some]) / len(some),
            "unstored": lambda: seconds(lambda: [list(job.samples(str(scan))) for scan in some]) / len(some),
        },
        rounds,
    )
    ds = fc.open(folder / "cache")
    for scan, inside in itertools.product(some[:3], (matrix_inside, tuned)):
        for box, points in enumerate(plain_objects(scan, inside)):
            np.testing.assert_array_equal(ds[f"{scan.stem}/{box}"]["points"], points)
    what = f"object database, {frames:,} {what} of {len(ds) / frames:.0f} boxes"
    return [
        rate(f"{what}, against the plain per-box test: frames/s", 1, times["plain"], times["build"], 3),
        rate("… against that test tuned to work column by column", 1, times["tuned"], times["build"], None),
        rate("… against the tuned test, neither storing", 1, times["tuned, unstored"], times["unstored"], None),
    ]


def main() -> None:
    parser = arguments(__doc__)
    usual = ROOT / ".venv-l5kit/bin/python"
    parser.add_argument("--l5kit-python", default=usual if usual.exists() else None, help="a Python that has l5kit")
    args = parser.parse_args()
    rounds = 1 if args.quick else 2
    with work_folder("driving") as folder:
        log("l5kit")
        rows = l5kit(folder, args.l5kit_python, args.quick)
        log("object database")
        if (DATA / "kitti").is_dir():
            frames = 30 if args.quick else 3712  # the size of KITTI's usual training half
            rows += object_database(DATA / "kitti/training", folder / "real", "real frames", frames, rounds)
        points, boxes = lidar_files.random_frame(0, boxes=40, background=110_000)
        lidar_files.write_kitti(folder / "street", "000000", points, boxes, ["Car"] * len(boxes))
        rows += object_database(folder / "street", folder / "busy", "made-up frames", 6 if args.quick else 400, rounds)
    comparisons(rows, "Driving recipes, on one core")
    targets(rows)


if __name__ == "__main__":
    main()
