"""Times l5kit's own AgentDataset without rasters. `benchmarks.driving` runs it, with a Python that has l5kit.

Arguments: a store, which gains l5kit's agent mask; how many samples to time; a .npz file for the results.
"""

import sys
import time

import numpy as np
from l5kit.data import ChunkedDataset
from l5kit.dataset import AgentDataset
from l5kit.rasterization import RenderContext, StubRasterizer

# The stub draws nothing, and at one pixel its blank image costs nothing either.
CONFIG = {
    "model_params": {"history_num_frames": 10, "future_num_frames": 50, "step_time": 0.1},
    "raster_params": {
        "raster_size": [1, 1],
        "pixel_size": [0.5, 0.5],
        "ego_center": [0.25, 0.5],
        "set_origin_to_bottom": True,
        "filter_agents_threshold": 0.5,
        "disable_traffic_light_faces": True,
    },
}


def main(store, count, out):
    context = RenderContext(np.array([1, 1]), np.array([0.5, 0.5]), np.array([0.25, 0.5]), True)
    dataset = AgentDataset(CONFIG, ChunkedDataset(store).open(), StubRasterizer(context))
    start = time.process_time()
    samples = [dataset[index] for index in range(min(int(count), len(dataset)))]
    seconds = time.process_time() - start
    np.savez(out, seconds=seconds, **{name: [sample[name] for sample in samples] for name in samples[0]})


if __name__ == "__main__":
    main(*sys.argv[1:])
