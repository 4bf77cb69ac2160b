"""The `audio` recipe on one core, against lhotse's `compute_and_store_features` with its default storage.

The real recordings are read from $FEATCACHE_TEST_DATA (default ../shared) and repeated; without them, noise is used.
Both sides read the same manifest and store every cut. The recipe's time includes starting its worker and indexing;
lhotse's leaves out its import.
"""

from __future__ import annotations

import os
import shutil
from pathlib import Path

import numpy as np
import soundfile
import torch
from lhotse import CutSet, Fbank, Recording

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

DATA = (ROOT / os.environ.get("FEATCACHE_TEST_DATA", "../shared") / "data/audio").resolve()
RATE = 16_000  # lhotse's default extractor takes no other


def recordings(folder: Path) -> tuple[dict[str, Path], str]:
    """A WAV and a FLAC file, and what they are."""
    if DATA.is_dir():
        return {"WAV": DATA / "libri-1088-134315-0000.wav", "FLAC": DATA / "2412-153948-0000.flac"}, "real"
    files = {kind: folder / f"noise.{kind.lower()}" for kind in ("WAV", "FLAC")}
    for file in files.values():
        soundfile.write(file, np.random.default_rng(0).normal(0, 0.05, 12 * RATE), RATE)
    return files, "made-up"


def compare(file: Path, what: str, duration: float | None, total: float, folder: Path, rounds: int) -> Target:
    """Cuts of `duration` seconds, or whole ones, that add up to `total` seconds."""
    cut = Recording.from_file(file).to_cut()
    cut = cut.truncate(offset=1, duration=duration) if duration else cut
    count, manifest = round(total / cut.duration), folder / "cuts.jsonl.gz"
    CutSet.from_cuts(cut.with_id(f"{place:06}") for place in range(count)).to_file(manifest)

    def lhotse() -> None:
        cuts = CutSet.from_file(manifest).compute_and_store_features(Fbank(), folder / "lhotse", progress_bar=False)
        cuts.to_file(folder / "stored.jsonl.gz")

    def timed(name: str, action: object) -> float:
        shutil.rmtree(folder / name, ignore_errors=True)
        return seconds(action)

    times = interleave(
        {
            "lhotse": lambda: timed("lhotse", lhotse),
            "cache": lambda: timed("cache", lambda: fc.build("audio", folder / "cache", inputs=manifest, workers=1)),
        },
        rounds,
    )
    ds, stored = fc.open(folder / "cache"), next(iter(CutSet.from_file(folder / "stored.jsonl.gz")))
    assert len(ds) == count
    np.testing.assert_allclose(ds[stored.id]["fbank"], stored.load_features(), atol=2e-3)
    theirs, ours = (count * cut.duration / times[name] for name in ("lhotse", "cache"))
    name = f"{count:,} {what} cuts of {cut.duration:.0f} s: seconds of sound a second"
    return Target(name, number(theirs), number(ours), ours / theirs, at_least=1)


def main() -> None:
    args = arguments(__doc__).parse_args()
    torch.set_num_threads(1)
    hours, rounds = (0.05, 1) if args.quick else (5, 1)
    rows = []
    with work_folder("audio") as folder:
        files, origin = recordings(folder)
        for kind, duration, share in ("WAV", None, 1), ("FLAC", None, 1), ("WAV", 2, 0.3):
            log(f"{kind}, {duration or 'whole'}")
            rows.append(compare(files[kind], f"{origin} {kind}", duration, 3600 * hours * share, folder, rounds))
    comparisons(rows, "The `audio` recipe against lhotse, on one core")
    targets(rows)


if __name__ == "__main__":
    main()
