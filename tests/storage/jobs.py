"""Jobs for the tests of whole builds. A worker imports this file, so it stays light."""

import json
import os
import sqlite3
import time
import zlib
from contextlib import closing
from dataclasses import dataclass, field
from http.client import HTTPConnection
from pathlib import Path

import fsspec
import numpy as np

import featcache as fc

INPUTS, PER_INPUT = 6, 20
COUNT = INPUTS * PER_INPUT
ARRAYS = 2


def expected(index):
    random = np.random.default_rng(index)
    return {"fixed": random.random(64, np.float32), "ragged": random.integers(0, 1 << 60, 1 + index % 7 * 40)}


def same(sample, index):
    wanted = expected(index)
    return sample.keys() == wanted.keys() and all(np.array_equal(sample[name], wanted[name]) for name in wanted)


@dataclass
class Numbers(fc.Job):
    shift: int = 0

    def inputs(self):
        return list(range(INPUTS))

    def samples(self, number):
        for index in range(number * PER_INPUT, (number + 1) * PER_INPUT):
            yield fc.Sample(key=f"s{index}", data=index, tags={"odd": index % 2 == 1})

    def compute(self, index):
        return expected(index + self.shift)


@dataclass
class Logs(fc.Job):
    """SQLite needs a real file. Each sample says where that was, and what lay beside it."""

    def samples(self, path):
        with closing(sqlite3.connect(f"file:{path}?mode=ro", uri=True)) as log:
            values = [value for (value,) in log.execute("select value from rows")]
        scratch = Path(path).parents[1]
        yield {"values": np.array(values), "path": path, "copies": len(list(scratch.rglob("*.db")))}


@dataclass
class Streams(fc.Job):
    fetch = False

    def samples(self, url):
        with fsspec.open(url) as file:
            yield {"head": file.read(6), "remote": "://" in url}


@dataclass
class Folders(fc.Job):
    def expand(self, path):
        return [path]

    def samples(self, folder):
        files = [path for path in Path(folder).rglob("*") if path.is_file()]
        yield {"files": {str(path.relative_to(Path(folder).parent)): zlib.crc32(path.read_bytes()) for path in files}}


def first_bytes(path):
    if "bad" in path:
        raise ValueError(f"cannot parse {path}")
    return {"head": Path(path).read_bytes()[:6]}


@dataclass
class Watcher(fc.Job):
    """Its first sample fills a shard. The second says whether it was computed during that shard's upload."""

    proxy: str = field(default="", compare=False)

    def inputs(self):
        return [0]

    def samples(self, _):
        yield {"data": np.random.default_rng(0).random(4000), "during_upload": False}
        yield {"data": np.zeros(4000), "during_upload": self.sees_a_shard_without_a_receipt()}

    def sees_a_shard_without_a_receipt(self):
        for _ in range(2000):
            with closing(HTTPConnection(self.proxy)) as connection:
                connection.request("CONTROL", "/", "null")
                targets = " ".join(target for _, target, *_ in json.load(connection.getresponse()))
            if "/shards/" in targets:
                return "/receipts/" not in targets
            time.sleep(0.03)
        return False


def process_id(sample):
    return sample | {"process": os.getpid()}
