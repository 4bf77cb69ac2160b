"""One of two ranks, which trains in several right and wrong ways, and prints what it was warned of in each."""

import json
import sys
import warnings
from pathlib import Path

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader

import featcache as fc
from featcache.torch import Sampler, loader

rank = int(sys.argv[1])
dist.init_process_group("gloo", init_method=Path(sys.argv[2]).absolute().as_uri(), rank=rank, world_size=2)


def new(seed, **options):
    return loader(range(200), 5, shuffle=True, seed=seed, **options)


def train(*loaders, sets_epoch=False, meets=True, alone=lambda: None, inside=lambda: None):
    """The warnings, and the fewest samples that an epoch had."""
    counts = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for epoch in range(2):
            if rank == 0:
                alone()
            if sets_epoch:
                loaders[0].set_epoch(epoch)
            seen = torch.zeros(200)
            for batch, *_ in zip(*loaders):
                seen[batch["n"] if isinstance(batch, dict) else batch] = 1
                if seen.sum() == 10:
                    inside()
                if meets:
                    dist.all_reduce(torch.zeros(1))
            dist.all_reduce(seen)
            counts.append(int(seen.count_nonzero()))
    return " ".join(str(each.message) for each in caught), min(counts)


looped, mended, peeked, nested, loaded = new(1), new(2), new(3), new(7), new(8)
if rank == 0:
    loaded.load_state_dict({**loaded.state_dict(), "position": 3})
found = {
    "seed + rank": train(new(10 + rank)),
    "a loop on rank 0": train(looped, alone=lambda: list(looped)),
    "a state on rank 0": train(loaded),
    "a share of a share": train(loader(fc.open(sys.argv[3])[rank::2], 5, shuffle=True)),
    "a DataLoader": train(DataLoader(range(200), 5, sampler=Sampler(range(200), seed=30 + rank))),
    "a loop inside the loop": train(nested, inside=lambda: list(nested)),
    "and then set_epoch": train(mended, alone=lambda: list(mended), sets_epoch=True),
    "a peek on rank 0": train(peeked, alone=lambda: next(iter(peeked))),
    "two loaders": train(new(4), new(5)),
    "ranks at their own pace": train(new(6), meets=False),
    "all samples on each rank": train(new(20 + rank, num_replicas=1)),
}
print(json.dumps(found))
dist.destroy_process_group()
