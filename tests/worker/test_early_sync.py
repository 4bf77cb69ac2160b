"""A large shard goes to the disk while the job still runs."""

import errno
import os
import threading

import numpy as np
import pytest

import featcache as fc
from featcache.errors import StorageError

SIZE = 4 << 20


@pytest.mark.filterwarnings("ignore::pytest.PytestUnhandledThreadExceptionWarning")  # the commit's SystemExit
@pytest.mark.parametrize("fails", [False, True])
def test_a_shard_is_synced_before_its_end_and_a_fault_then_is_not_lost(tmp_path, monkeypatch, fails):
    synced = threading.Event()

    def fsync(descriptor):
        if os.fstat(descriptor).st_size > SIZE and not synced.is_set():
            synced.set()
            if fails:  # only once, as on Linux
                raise OSError(errno.EIO, "Input/output error")

    class Large(fc.Job):
        version = 1

        def compute(self, n):
            assert n < 9 or synced.wait(30)
            return {"x": np.full(SIZE, n, np.uint8)}

    monkeypatch.setattr(os, "fsync", fsync)
    if fails:
        with pytest.raises(StorageError, match="Input/output error"):
            fc.build(Large(), tmp_path / "c", inputs=range(10), workers=0, codec="none")
        assert not list(tmp_path.glob("c/receipts/*.receipt"))
    else:
        fc.build(Large(), tmp_path / "c", inputs=range(10), workers=0, codec="none")
        assert [sample["x"][-1] for sample in fc.open(tmp_path / "c")] == list(range(10))
