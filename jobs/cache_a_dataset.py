"""Cache a map-style dataset of your own, even one that will not pickle.

python jobs/cache_a_dataset.py cache/
python jobs/cache_a_dataset.py rasters/ agent_motion_config.yaml scenes/sample.zarr   # l5kit's, if it is installed
"""

import sys
import threading

import numpy as np

import featcache as fc


class Discs:
    """A small stand-in for a rasteriser. Its lock, like an open file or a C++ map object, keeps it from pickling."""

    def __init__(self):
        self.lock = threading.Lock()
        self.distance = np.hypot(*np.mgrid[-1:1:5j, -1:1:5j])

    def __len__(self):
        return 1200

    def __getitem__(self, index):
        radius = index / len(self)
        with self.lock:
            return {"image": (self.distance < radius).astype(np.uint8), "radius": radius}


def l5kit_rasters(config, store):
    """`store` lies in L5KIT_DATA_FOLDER."""
    from l5kit.configs import load_config_data
    from l5kit.data import ChunkedDataset, LocalDataManager
    from l5kit.dataset import AgentDataset
    from l5kit.rasterization import build_rasterizer

    config, files = load_config_data(config), LocalDataManager()
    return AgentDataset(config, ChunkedDataset(files.require(store)).open(), build_rasterizer(config, files))


if __name__ == "__main__":
    out, *for_l5kit = sys.argv[1:]
    print(fc.cache(lambda: l5kit_rasters(*for_l5kit) if for_l5kit else Discs(), out))
