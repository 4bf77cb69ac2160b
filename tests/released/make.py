"""Made `stored`, which is never made again: what a release wrote must go on working as it is.

It was run from a folder outside the repository, with commit 4f2c474 checked out in RELEASE:

    PYTHONPATH=RELEASE:REPOSITORY python -m tests.released.make
"""

import functools
import itertools
import json
import operator
import os
import pickle
import shutil
import sys
import tempfile
from pathlib import Path

import fsspec
import pyarrow.compute as pc

import featcache as fc
from featcache.torch import collate, loader
from tests.released import cases
from tests.released.cases import STORED
from tests.storage import servers


def make_caches(scratch):
    cases.build_function(STORED / "function", cases.FUNCTION_INPUTS, shard_size=500)
    cases.build_function(STORED / "half", cases.HALF_INPUTS, node_rank=0, num_nodes=2)
    cases.build_parts(STORED / "parts", cases.PARTS_INPUTS)
    cases.build_recipe(STORED / "recipe", scratch / "files", 3)
    for folder in STORED.glob("*/progress"):  # It names the machine.
        shutil.rmtree(folder)


def write_json(name, records):
    lines = [f"{json.dumps(key)}: {json.dumps(value, separators=(',', ':'))}" for key, value in records.items()]
    (STORED / name).write_text("{\n" + ",\n".join(lines) + "\n}\n")


def make_orders():
    orders, states = {}, {}
    for name in cases.SAMPLERS:
        orders[name] = [
            {"epoch": epoch, "ranks": ranks, "order": cases.order_of(name, epoch, ranks)}
            for epoch, ranks in [(0, 1), (1, 1), (2, 3)]
        ]
        for kind, make in {"sampler": cases.sampler_of, "loader": cases.loader_of}.items():
            if (kind, name) not in [("loader", "large"), ("loader", "short")]:
                state = cases.state_of(make, name)
                rests = [cases.rest_of(make, name, state, ranks) for ranks in (1, 2, 3)]
                states[f"{kind} {name}"] = {"state": state, "rests": rests}
    write_json("orders.json", orders)
    write_json("states.json", states)


def write_pickle(name, value, places=()):
    pickled = pickle.dumps(value, protocol=3)
    for place, mark in [(STORED / "function", "FUNCTION"), (STORED / "parts", "PARTS"), *places]:
        pickled = cases.replace_text(pickled, str(place), mark)
    # numpy 2 reads its old module names, and numpy 1.23 does not know the new ones.
    (STORED / "pickles" / f"{name}.pickle").write_bytes(pickled.replace(b"cnumpy._core.", b"cnumpy.core."))


def make_dataset_pickles(scratch):
    ds = fc.open(STORED / "function")
    ids = [fc.open(STORED / name, features="id") for name in ("function", "parts")]
    views = {
        "whole": ds,
        "slice": ds[40:5:-3],
        "subset": ds.subset(["n7", "n3", "n44", "n3"]),
        "sliced_subset": ds.subset([9, 2, 30, 31, 4])[1:4],
        "filter": ds.filter(kind=["rare", "some"]),
        "expression": ds.filter(pc.field("seconds") > 8),
        "split": ds.split({"train": 0.7, "val": 0.3}, seed=5)["val"],
        "concat": fc.concat([ds[45:], ds.filter(kind="rare")]),
        "features": fc.concat(ids),
        "transform": fc.open(STORED / "function", transform=operator.itemgetter("id")),
        "tensors": fc.open(STORED / "function", tensors=True),
    }
    for name, view in views.items():
        write_pickle(name, view)
    kept = fc.open(STORED / "function", cache_dir=scratch / "kept", cache_size="64M")
    write_pickle("cache_dir", kept, [(scratch / "kept", "KEPT")])


def make_remote_pickles(scratch):
    fsspec.filesystem("memory").put(str(STORED / "function"), "/released", recursive=True)
    write_pickle("memory", fc.open("memory://released"))
    with servers.web_server(STORED) as url:
        write_pickle("http", fc.open(f"{url}/function"), [(f"{url}/function", "URL")])
    with servers.s3_server(scratch) as endpoint:
        os.environ.update(servers.s3_variables(endpoint))
        fsspec.filesystem("s3").put(str(STORED / "function"), "bucket/released", recursive=True)
        write_pickle("s3", fc.open("s3://bucket/released"))


def make_loader_pickles():
    ds = fc.open(STORED / "function")
    write_pickle("collate", functools.partial(collate, concat="points"))
    write_pickle("samples", ds.__getitems__([1, 6]))
    write_pickle("loader_own_sampler", loader(ds, 2, sampler=[4, 2, 9], fill=-1))
    passes = {}
    for name in ("plain", "by", "window", "budget"):
        batches = cases.loader_of(name, 1, 2)
        write_pickle(f"{name}_fresh", batches)
        list(itertools.islice(batches, 2))
        write_pickle(f"{name}_begun", batches)
        batches.load_state_dict(cases.state_of(cases.loader_of, name))
        write_pickle(f"{name}_resumed", batches)
    for path in sorted((STORED / "pickles").glob("*.pickle")):
        if path.stem.endswith(("_fresh", "_begun", "_resumed")):
            batches = pickle.loads(cases.replace_text(path.read_bytes(), "FUNCTION", str(STORED / "function")))
            passes[path.stem] = {"state": batches.state_dict(), "passes": [cases.one_pass(batches) for _ in range(2)]}
    write_json("loaders.json", passes)


if __name__ == "__main__":
    if STORED.exists():
        sys.exit(f"{STORED} holds what release 1 wrote, and must stay as it is. If a test of it fails, mend the code.")
    (STORED / "pickles").mkdir(parents=True)
    with tempfile.TemporaryDirectory() as folder:
        make_caches(Path(folder))
        make_orders()
        make_dataset_pickles(Path(folder))
        make_remote_pickles(Path(folder))
        make_loader_pickles()
