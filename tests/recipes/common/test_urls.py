"""The recipes that read several files of an input, or a part of one, find and read them at a URL too."""

import fsspec
import numpy as np
import pytest

from featcache.recipes.audio import Audio
from featcache.recipes.av2 import Av2
from featcache.recipes.kitti import Kitti
from featcache.recipes.l5kit import L5kit


def computed(job, path):
    job.setup()
    return {sample.key: job.compute(sample.data) for item in job.expand(path) for sample in job.samples(item)}


@pytest.mark.parametrize(
    ("kind", "name"), [(Av2, "av2"), (Kitti, "kitti"), (L5kit, "l5kit"), (Audio, "audio/cuts.jsonl.gz")]
)
def test_a_url_gives_what_the_disk_gives(shared, kind, name):
    if kind is Audio:
        pytest.importorskip("soundfile")
    memory, folder = fsspec.filesystem("memory"), name.partition("/")[0]
    memory.put(str(shared / "data" / folder), f"/recipes/{folder}", recursive=True)
    try:
        found = computed(kind(), f"memory:///recipes/{name}")
    finally:
        memory.rm("/recipes", recursive=True)
    wanted = computed(kind(), str(shared / "data" / name))
    assert list(found) == list(wanted) != []
    np.testing.assert_equal(found.popitem(), wanted.popitem())
