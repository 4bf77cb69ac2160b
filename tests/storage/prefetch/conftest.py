import gc
import importlib.util

import pytest

import featcache as fc

if importlib.util.find_spec("torch"):
    from tests.storage.prefetch.helpers import CHUNK, COUNT, ROWS, SHARDS, fetchers, shard_of_samples
else:
    collect_ignore_glob = ["*.py"]


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    folder = tmp_path_factory.mktemp("stored")
    fc.build(shard_of_samples, folder, inputs=list(range(SHARDS)), workers=0, shard_size=ROWS * CHUNK * 2)
    assert fc.open(folder).locate(range(COUNT))[1].tolist() == [number // ROWS for number in range(COUNT)]
    return folder


@pytest.fixture
def bucket(web, stored):
    web.put(stored)
    web.proxy.set()
    yield web
    gc.collect()
    assert not fetchers()


@pytest.fixture
def ds(bucket, tmp_path):
    return lambda **options: fc.open(bucket.url, **{"features": ["x", "number"], "cache_dir": tmp_path, **options})
