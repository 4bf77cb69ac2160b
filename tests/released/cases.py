"""What the stored fixtures are of. `make.py` ran these on release 1, and the tests run them on today's code."""

import hashlib
import itertools
import json
import os
import struct
from pathlib import Path

import numpy as np

import featcache as fc

STORED = Path(__file__).parent / "stored"
JOBS = Path(__file__).parent / "jobs.py"
FUNCTION_INPUTS = [0, 10, 20, 30, 40]
PARTS_INPUTS = [100, 110]
HALF_INPUTS = [0, 10, 20, 30]


def build_function(out, inputs, **options):
    return fc.build(f"{JOBS}:tens", out, inputs=inputs, settings={"scale": 0.5}, workers=1, **options)


def build_parts(out, inputs):
    return fc.build(f"{JOBS}:Parts", out, inputs=inputs, settings={"offset": 7}, workers=1)


def build_recipe(out, folder, count):
    """Import `count` files. A file is stamped by its size and time, so both are the same wherever this runs."""
    for number in range(count):
        path = folder / f"part{number % 2}" / f"{number}.npy"
        path.parent.mkdir(parents=True, exist_ok=True)
        np.save(path, np.arange(number + 1, dtype="i4"))
        os.utime(path, (1_700_000_000, 1_700_000_000 + number))
    return fc.build("files", out, inputs=str(folder), workers=1)


def replace_text(pickled, old, new):
    """Replace one whole string, such as a cache's location, in a pickle of protocol 3, which has no frames."""

    def spelled(text):
        return b"X" + struct.pack("<I", len(text.encode())) + text.encode()

    return pickled.replace(spelled(old), spelled(new))


# By name: the dataset, and the sampler's options. Above 16,384 samples the shuffle takes another way.
SAMPLERS = {
    "plain": ("whole", {}),
    "seed": ("whole", {"seed": -3}),
    "unshuffled": ("whole", {"shuffle": False}),
    "drop_last": ("whole", {"drop_last": True}),
    "repeats": ("whole", {"repeats": 3}),
    "view": ("view", {"seed": 1}),
    "weights": ("concat", {"weights": [1, 3]}),
    "balanced": ("concat", {"weights": "balanced"}),
    "by": ("whole", {"by": "kind", "weights": {"rare": 2, "some": 1, "common": 0.5}}),
    "by_balanced": ("whole", {"by": "kind", "weights": "balanced", "repeats": 2}),
    "window": ("whole", {"window": 2}),
    "short": ("whole", {"num_samples": 20}),
    "long": ("whole", {"num_samples": 120}),
    "large": ("large", {}),
    "budget": ("whole", {"tag": "seconds", "budget": 24}),
    "budget_unshuffled": ("whole", {"tag": "seconds", "budget": 24, "shuffle": False}),
}


def sampler_of(name, rank=0, ranks=1):
    from featcache.torch import BudgetSampler, Sampler

    ds = fc.open(STORED / "function")
    datasets = {"whole": ds, "view": ds[3::2], "concat": fc.concat([ds[:15], ds[20:]]), "large": range(20_011)}
    dataset, options = SAMPLERS[name]
    kind = BudgetSampler if "budget" in options else Sampler
    return kind(datasets[dataset], rank=rank, num_replicas=ranks, **options)


def loader_of(name, rank=0, ranks=1):
    from featcache.torch import loader

    sampler = sampler_of(name, rank, ranks)
    batch_size = None if "budget" in name else 4
    return loader(sampler.dataset, batch_size, sampler=sampler, drop_last=name == "drop_last")


def one_pass(source):
    """A sampler's items, or the ids in a loader's batches. A long pass is given by its digest."""
    items = [item["id"].tolist() if isinstance(item, dict) else item for item in source]
    return items if len(items) < 1000 else hashlib.sha256(json.dumps(items).encode()).hexdigest()


def order_of(name, epoch, ranks):
    """Each rank's pass."""
    samplers = [sampler_of(name, rank, ranks) for rank in range(ranks)]
    for sampler in samplers:
        sampler.set_epoch(epoch)
    return [one_pass(sampler) for sampler in samplers]


def state_of(make, name):
    """The state of rank 0 of 2, three steps into epoch 1. `make` is `sampler_of` or `loader_of`."""
    source = make(name, 0, 2)
    source.set_epoch(1)
    assert len(list(itertools.islice(source, 3))) == 3
    return source.state_dict()


def rest_of(make, name, state, ranks):
    """Each rank's pass after loading a state."""
    sources = [make(name, rank, ranks) for rank in range(ranks)]
    for source in sources:
        source.load_state_dict(state)
    return [one_pass(source) for source in sources]
