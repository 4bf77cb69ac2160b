import os
import sys
from pathlib import Path

import numpy as np
import pytest

import featcache as fc


@pytest.mark.skipif(sys.platform != "linux", reason="reads are announced only on Linux")
@pytest.mark.parametrize("read", [lambda ds, rows: ds.columns(rows), lambda ds, rows: ds.__getitems__(rows)])
def test_a_cold_batch_announces_its_chunks_and_a_warm_one_does_not(read, tmp_path, monkeypatch):
    def job(number):
        return {"fixed": np.full(8, number, np.uint8), "ragged": np.full(8 + number, 100 + number, np.uint8)}

    fc.build(job, tmp_path, inputs=range(40), workers=0, codec="none")
    for file in Path(tmp_path).rglob("c.*"):
        file.read_bytes()
    announced = []
    monkeypatch.setattr(os, "posix_fadvise", lambda file, at, size, _: announced.append(os.pread(file, size, at)))
    ds = fc.open(tmp_path)
    read(ds, [30, 7])
    wanted = [value.tobytes() for number in (30, 7) for value in job(number).values()]
    assert len(announced) == 4 and all(any(value in chunk for chunk in announced) for value in wanted)
    for _ in range(200):
        read(ds, [30, 7])
    assert len(announced) < 400
