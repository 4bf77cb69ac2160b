"""Data that the first release's recipes misread, beside data that they read rightly.

`stored` has the caches that it made of each, and is never made again. It was written by:

PYTHONPATH=RELEASE:REPOSITORY python -P -m tests.recipes.common.lookalikes
"""

import os
import shutil
import sys
import tempfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import featcache as fc
from tests.recipes.av2.av2_files import write_scenario
from tests.recipes.lidar import lidar_files

STORED = Path(__file__).parent / "stored"
POINTS, BOXES = lidar_files.random_frame(3, boxes=2, columns=6, background=40)
POINTS = POINTS[:140].round(1)


def waymo(folder, is_other):
    if is_other:
        lidar_files.write_mmdetection(folder, "0000000", POINTS, BOXES, ["Car", "Cyclist"])
    else:
        lidar_files.write_waymo(folder, "train_000000", POINTS, BOXES, ["VEHICLE", "CYCLIST"])


def kitti(folder, is_other):
    lidar_files.write_kitti(folder, "000000", POINTS[:, : 4 + is_other], BOXES, ["Car", "Van"])


def av2(folder, is_other):
    path = write_scenario(folder, "a")
    table = pq.read_table(path)
    observed = pa.array(table["timestep"].to_numpy() < (11 if is_other else 50))
    pq.write_table(table.set_column(0, "observed", observed), path)


def files(folder, is_other):
    folder.mkdir(exist_ok=True)
    with open(folder / "a.npy", "wb") as file:
        for _ in range(1 + is_other):
            np.save(file, np.arange(3))


WRITERS = {write.__name__: write for write in (waymo, kitti, av2, files)}


def write(recipe, folder, is_other):
    """With the times that the stored caches know the files by."""
    WRITERS[recipe](folder, is_other)
    for path in folder.rglob("*"):
        os.utime(path, (1_700_000_000, 1_700_000_000))


def cache_name(recipe, is_other):
    return f"{recipe}_{'misread' if is_other else 'right'}"


if __name__ == "__main__":
    if STORED.exists():
        sys.exit(f"{STORED} holds what release 1 wrote, and must stay as it is. If a test of it fails, mend the code.")
    for name in WRITERS:
        for other in False, True:
            with tempfile.TemporaryDirectory() as scratch:
                write(name, Path(scratch) / "data", other)
                cache = STORED / cache_name(name, other)
                fc.build(name, cache, inputs=Path(scratch) / "data", workers=1)
                shutil.rmtree(cache / "progress", ignore_errors=True)  # It names the machine.
