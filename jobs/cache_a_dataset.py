"""Cache a map-style dataset of your own, even one that will not pickle.

    featcache build jobs/cache_a_dataset.py:CacheDataset --out cache
    featcache build jobs/cache_a_dataset.py:L5kitRasters --out rasters --set config=agent_motion_config.yaml

Afterwards `fc.open("cache")[i]` is `dataset[i]`. To cache yours, copy this file and change `make_dataset`.
"""

import threading
from dataclasses import dataclass, field
from typing import Optional

import numpy as np

import featcache as fc

SAMPLES_PER_INPUT = 1000


class Discs:
    """A small stand-in for a rasteriser. Its lock, like an open file or a C++ map object, keeps it from pickling."""

    def __init__(self, size):
        self.lock = threading.Lock()
        self.distance = np.hypot(*np.mgrid[-1 : 1 : size * 1j, -1 : 1 : size * 1j])

    def __len__(self):
        return 1200

    def __getitem__(self, index):
        radius = index / len(self)
        with self.lock:
            return {"image": (self.distance < radius).astype(np.uint8), "radius": radius}


@dataclass
class CacheDataset(fc.Job):
    """Stores every item of a map-style dataset, in order, keyed by its index. Items are dicts."""

    size: int = 32

    # Only this class's own code is tracked. Raise the version when the dataset's code or its data change.
    version = 1

    def make_dataset(self):
        return Discs(self.size)

    def inputs(self):
        # Ranges, not single indices: the plan stays small, and a worker reads neighbouring samples.
        length = len(self.make_dataset())
        return [[start, min(start + SAMPLES_PER_INPUT, length)] for start in range(0, length, SAMPLES_PER_INPUT)]

    def setup(self):
        self.dataset = self.make_dataset()  # once in each worker, so it never has to pickle

    def samples(self, span):
        for index in range(*span):
            yield fc.Sample(key=str(index), data=index)

    def compute(self, index):
        return self.dataset[index]


@dataclass
class L5kitRasters(CacheDataset):
    """Stores l5kit's AgentDataset with its rasters. It needs l5kit, and L5KIT_DATA_FOLDER or the setting `data`."""

    size: int = 224
    config: str = "agent_motion_config.yaml"
    store: str = "scenes/sample.zarr"
    data: Optional[str] = field(default=None, compare=False)

    def make_dataset(self):
        from l5kit.configs import load_config_data
        from l5kit.data import ChunkedDataset, LocalDataManager
        from l5kit.dataset import AgentDataset
        from l5kit.rasterization import build_rasterizer

        config, files = load_config_data(self.config), LocalDataManager(self.data)
        config["raster_params"]["raster_size"] = [self.size, self.size]
        return AgentDataset(config, ChunkedDataset(files.require(self.store)).open(), build_rasterizer(config, files))

    def compute(self, index):
        sample = self.dataset[index]
        # The rasteriser draws in bytes and divides by 255. Bytes are a quarter of the size: divide after loading.
        return {**sample, "image": np.rint(sample["image"] * 255).astype(np.uint8)}
