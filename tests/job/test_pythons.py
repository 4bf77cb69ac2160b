"""A fingerprint is the same on every Python. This runs on the oldest too, so one digest must hold for both."""

import shutil
from pathlib import Path

from featcache.format.document import digest
from featcache.format.provenance.reader import read_all_provenance
from featcache.storage import open_store

HERE = Path(__file__).parent
# Caches hold these. If one changes, every cache of such a job is refused or probed: mend the code instead.
PINNED = {
    "ids": "8387c1415a24ad7f9c8b7dc6",
    "fingerprints": "e86861585221e89806db6987",
    "listing": "634f021dc25b1b963459bdfa",
}


def build(cli, folder, cache):
    result = cli("build", f"{folder / 'job.py'}:Rich", "--out", cache, "--workers", 1)
    return result.stdout + result.stderr


def test_a_rich_job_has_its_pinned_fingerprint(cli, tmp_path):
    assert "4 computed" in build(cli, HERE / "rich", tmp_path / "cache")
    [run] = read_all_provenance(open_store(tmp_path / "cache"))
    names = run.producers[0].fingerprint.code.keys()
    assert names >= {"counted", "late.shifted", "shapes.Point.length", "shapes.Colour._missing_", "a lambda in STEPS"}
    assert {
        "ids": digest([found.identity.id for found in run.producers]),
        "fingerprints": digest([found.fingerprint.digest for found in run.producers]),
        "listing": run.listing,
    } == PINNED


def test_release_1s_cache_of_it_goes_on(cli, tmp_path):
    """Release 1 built rich/cache on Python 3.11, from job.py:Rich with one worker."""
    cache = shutil.copytree(HERE / "rich" / "cache", tmp_path / "cache")
    said = build(cli, HERE / "rich", cache)
    assert " 0 computed" in said and "Probing" not in said
