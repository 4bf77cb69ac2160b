import pytest

import featcache as fc
from tests.dataset.logs import Logs


@pytest.fixture(scope="session")
def cache(tmp_path_factory):
    """Logs 0 to 19, of 10 samples each, in many shards."""
    path = tmp_path_factory.mktemp("logs") / "cache"
    fc.build(Logs(), path, inputs=list(range(20)), workers=2, shard_size=100)
    return path


@pytest.fixture(scope="session")
def other(tmp_path_factory):
    """Logs 20 to 24."""
    path = tmp_path_factory.mktemp("logs") / "other"
    fc.build(Logs(), path, inputs=list(range(20, 25)), workers=1)
    return path


@pytest.fixture(scope="session")
def large(tmp_path_factory):
    """140,000 samples, which fill three of the manifest's row groups. Sample n has the key `kn`."""

    def job(block):
        for n in range(block * 70_000, (block + 1) * 70_000):
            yield fc.Sample(f"k{n}", {"n": n}, {"thousand": f"t{n // 1000}", "digit": n % 10})

    path = tmp_path_factory.mktemp("large") / "cache"
    fc.build(job, path, inputs=[0, 1], workers=1)
    return path
