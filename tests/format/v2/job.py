"""The job that made `cache`, a cache of format version 2 that every later release must read and continue.

Change neither. The job reaches no library, so it is the same on every machine. It was run in this folder by:

    LABEL=old NODE=0 featcache build job.py:Pinned --out cache --workers 1 --node-rank 0 --num-nodes 2
    LABEL=old NODE=1 featcache build job.py:Pinned --out cache --workers 1 --node-rank 1 --num-nodes 2
    featcache build job.py:Pinned --out cache --workers 1 --keep

The second node probed the first one's samples, and the third run replaced the tags. Then `progress/` was deleted.
"""

import os
from dataclasses import dataclass

import featcache as fc

LABEL = os.environ.get("LABEL", "new")
NODE = int(os.environ.get("NODE", "0"))
STEP = 3


def stepped(n):
    print("computing", n, "on node", NODE)
    return n * STEP


@dataclass
class Pinned(fc.Job):
    scale: float = 0.5

    def inputs(self):
        return [10, 20]

    def samples(self, log):
        for n in range(log, log + 2):
            yield fc.Sample(f"log {log}/{n}", n, {"label": LABEL, "n": n})

    def compute(self, n):
        return {"steps": stepped(n), "weight": n if n % 2 else n * self.scale}

    @fc.feature(version=1)
    def name(self, n):
        return f"sample {n}"
