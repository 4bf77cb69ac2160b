"""A cache of twelve equal shards, and ways to watch its fetchers."""

import contextlib
import itertools
import signal
import time
from collections import Counter

import numpy as np
import psutil
import torch

import featcache as fc
from featcache.dataset.remote.fetcher import _PROGRAM
from featcache.torch import Sampler, loader

SHARDS, ROWS, WIDTH = 12, 64, 600
COUNT = SHARDS * ROWS
CHUNK = WIDTH * 8  # bytes, about
STOP = f"os.kill(os.getpid(), {int(signal.SIGSTOP)})"


def values(number):
    return np.random.default_rng(number).integers(0, 1 << 62, WIDTH)


def shard_of_samples(shard):
    for number in range(shard * ROWS, (shard + 1) * ROWS):
        features = {"x": values(number), "y": -values(number), "number": number}
        yield fc.Sample(key=f"s{number}", data=features, tags={"shard": shard, "place": number % ROWS})


def fetchers(parent=None):
    found = []
    for child in (parent or psutil.Process()).children(recursive=True):
        with contextlib.suppress(psutil.Error):
            if "remote.download" in " ".join(child.cmdline()):
                found.append(child)
    return found


def begin_with(monkeypatch, code):
    """Have each new fetcher run some code first."""
    monkeypatch.setattr("featcache.dataset.remote.fetcher._PROGRAM", f"import os, resource; {code}; {_PROGRAM}")


def stopped_fetchers(count):
    until(lambda: [each.status() for each in fetchers()] == [psutil.STATUS_STOPPED] * count)
    return fetchers()


def until(condition):
    deadline = time.monotonic() + 60
    while not (result := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.01)
    return result


def numbers(batches, count=None):
    """Of the samples in some batches, whose values are checked."""
    seen = []
    for batch in itertools.islice(batches, count):
        own = batch["number"].tolist()
        assert np.array_equal(batch["x"], [values(number) for number in own])
        seen += own
    return seen


def copies(folder):
    """The whole copies of the large files: they end in a mark of 16 bytes."""
    found = []
    for path in folder.glob("featcache/*.data"):
        with contextlib.suppress(OSError):
            if path.stat().st_size > ROWS * CHUNK and path.read_bytes()[-16:].hex() == path.stem:
                found.append(path)
    return found


def whole_files(requests):
    """How often each large file was asked for whole."""
    return Counter(r.target for r in requests if r.received > ROWS * CHUNK and r.range.startswith("bytes=0-"))


def own(data, indices):
    return loader(data, 4, sampler=indices)


def stock(data):
    return torch.utils.data.DataLoader(data, 4, sampler=Sampler(data))


def shuffled(data):
    return loader(data, 4, shuffle=True)
