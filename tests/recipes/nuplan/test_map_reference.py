"""The native map features, against what the devkit's and planTF's builders gave on the reference maps."""

import numpy as np
import pytest

import featcache as fc
from tests.recipes.nuplan.nuplan_logs import build, leaves

shapely = pytest.importorskip("shapely")


@pytest.fixture(scope="module")
def expected(shared):
    """By token and feature, each array by its path."""
    found = {}
    with np.load(shared / "nuplan/expected/map-features.npz") as arrays:
        for name in arrays.keys() - {"index"}:
            token, feature, *path = name.split("/")
            found.setdefault(feature, {}).setdefault(token, {})["/".join(path)] = arrays[name]
    return found


@pytest.fixture
def reference(shared, expected, tmp_path):
    def run(feature, tokens=None, *, out="cache", flags=(), **settings):
        tokens = list(expected[feature]) if tokens is None else tokens
        settings.update(native=[feature], map_root=str(shared / "nuplan/maps"), scenario_tokens=tokens)
        return build(tmp_path / out, shared / "nuplan/map-logs", flags=flags, **settings)

    return run


def assert_equal(found, expected, atol=1e-5):
    assert found.keys() == expected.keys()
    for path, array in expected.items():
        assert (found[path].dtype, found[path].shape) == (array.dtype, array.shape), path
        np.testing.assert_allclose(found[path], array, rtol=0, atol=atol, err_msg=path)


def test_vector_map_equals_the_devkits_and_is_skipped_where_that_is_invalid(reference, expected):
    valid = {token: arrays for token, arrays in expected["vector_map"].items() if len(arrays["coords/0"])}
    dataset = reference("vector_map")
    assert 20 <= len(dataset) == len(valid) < 24
    for token, arrays in valid.items():
        assert_equal(leaves(dataset[token]["vector_map"]), arrays)


def test_vector_set_map_equals_the_devkits(reference, expected):
    dataset = reference("vector_set_map")
    assert len(dataset) == 24
    for token, arrays in expected["vector_set_map"].items():
        assert_equal(leaves(dataset[token]["vector_set_map"]), arrays)


def without_crosswalks(arrays):
    lanes = arrays["map/polygon_type"] != 2
    return {path: array[lanes] if path.startswith("map/") else array for path, array in arrays.items()}


def test_plantf_equals_its_builders(reference, expected):
    valid = {token: arrays for token, arrays in expected["plantf"].items() if "error" not in arrays}
    dataset = reference("plantf", list(valid))
    assert len(dataset) == 12
    for token, arrays in valid.items():
        found = leaves(dataset[token]["plantf"])
        assert_equal(without_crosswalks(found), without_crosswalks(arrays))
        if shapely.geos_version >= (3, 12):  # earlier ones give a crosswalk's corners in another order
            assert_equal(found, arrays, atol=5e-3)


def test_float32_rounds_all_of_plantf_but_the_origin(reference, expected):
    tokens = [token for token, arrays in expected["plantf"].items() if "error" not in arrays]
    whole, rounded = reference("plantf", tokens), reference("plantf", tokens, out="rounded", plantf_float32=True)
    for token in tokens:
        arrays = leaves(whole[token]["plantf"])
        floats = [path for path, array in arrays.items() if array.dtype == np.float64 and path != "origin"]
        for path, array in leaves(rounded[token]["plantf"]).items():
            assert array.dtype == (np.float32 if path in floats else arrays[path].dtype)
            step = np.maximum(np.spacing(np.abs(array)), 2**-16) if path in floats else 0
            assert (np.abs(array.astype(float) - arrays[path]) <= 0.76 * step).all(), path


def test_where_plantf_raises_the_sample_fails_with_the_cause(shared, expected, cli, tmp_path):
    failing = [token for token, arrays in expected["plantf"].items() if "error" in arrays]
    settings = [f"scenario_tokens={','.join(expected['plantf'])}", "native=plantf", f"map_root={shared}/nuplan/maps"]
    flags = [word for setting in settings for word in ("--set", setting)]
    flags += ["--inputs", shared / "nuplan/map-logs", "--out", tmp_path, "--workers", 1]
    said = cli("build", "nuplan", *flags, "--max-failures", len(failing)).stderr
    assert "route is empty" in said and "names the roadblock 999, which the map lacks" in said
    assert set(fc.open(tmp_path).tags["key"].to_pylist()) == expected["plantf"].keys() - set(failing)
