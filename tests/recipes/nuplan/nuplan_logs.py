"""What the nuPlan tests share: small logs, and ways to look at a cache."""

import json
import shutil
import sqlite3
from contextlib import closing

import numpy as np

import featcache as fc
from featcache.recipes.nuplan import NuPlan


class Keys(NuPlan):
    """The recipe's choice, without the cost of its features."""

    def features(self):
        return {"nothing": fc.feature(lambda scenario: 0, version=1, settings=())}


def build(out, inputs, job="nuplan", *, nodes=1, flags=(), **settings):
    """The cache that `nodes` nodes build, one after the other."""
    options = {"inputs": inputs, "settings": settings, "workers": 1, **dict(flags)}
    for rank in reversed(range(nodes)):
        fc.build(job, out, node_rank=rank, num_nodes=nodes, **options)
    if nodes > 1:
        fc.index(out)
    return fc.open(out)


def scenarios(dataset):
    """Sorted [log, token, type], as the devkit's results are kept."""
    return sorted([row["log"], row["key"], row["type"]] for row in dataset.tags.to_pylist())


def devkit_cases(shared):
    cases = json.loads((shared / "nuplan/expected/scenarios.json").read_text())["cases"]
    return {case["name"]: case for case in cases}


def sql(log, statement, *parameters):
    with closing(sqlite3.connect(log)) as db, db:
        return db.execute(statement, parameters).fetchall()


def frames(log):
    """The log's tokens in time order."""
    return [token for (token,) in sql(log, "SELECT lower(hex(token)) FROM lidar_pc ORDER BY timestamp")]


def copy_of(log, folder):
    folder.mkdir(exist_ok=True)
    return shutil.copyfile(log, folder / log.name)


def assert_same(found, expected, atol=0):
    """Equal in structure, types and dtypes, as well as in value."""
    assert type(found) is type(expected)
    if isinstance(expected, dict):
        assert list(found) == list(expected)
        found, expected = list(found.values()), list(expected.values())
    if isinstance(expected, (list, tuple)):
        assert len(found) == len(expected)
        for pair in zip(found, expected):
            assert_same(*pair, atol)
    elif isinstance(expected, np.ndarray):
        assert (found.dtype, found.shape) == (expected.dtype, expected.shape)
        np.testing.assert_allclose(found, expected, rtol=0, atol=atol)
    else:
        assert found == expected


def leaves(value, path=""):
    """Each array and number of a feature, as an array, by its path."""
    if not isinstance(value, (dict, list)):
        return {path[1:]: np.asarray(value)}
    parts = value.items() if isinstance(value, dict) else enumerate(value)
    return {name: leaf for step, part in parts for name, leaf in leaves(part, f"{path}/{step}").items()}
