"""The native map features, against what the devkit's and planTF's builders gave on the reference maps."""

import numpy as np
import pytest

import featcache as fc
from tests.recipes.nuplan.nuplan_logs import build, frames, leaves

shapely = pytest.importorskip("shapely")


@pytest.fixture(scope="module")
def expected(shared):
    """By token and feature, each array by its path."""
    found = {}
    with np.load(shared / "nuplan/expected/map-features.npz") as arrays:
        for name in sorted(arrays.keys() - {"index"}):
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


@pytest.fixture(scope="module")
def token():
    """Among many lanes and agents, with a route that planTF can use."""
    return "ebadf8bd6664de12"


def test_vector_maps_scales_are_walks_along_its_edges(reference, expected, token):
    [plain] = reference("vector_map", [token], vector_map_scales=None)[0]["vector_map"]["multi_scale_connections"]
    assert list(plain) == [1]
    following = {}
    for source, target in plain[1].tolist():
        following.setdefault(source, []).append(target)
    reached = expected["vector_map"][token]["multi_scale_connections/0/4"].tolist()
    further = [(source, target) for source, middle in reached for target in following.get(middle, ())]
    [found] = reference("vector_map", [token], out="5", vector_map_scales=[5, 4])[0]["vector_map"][
        "multi_scale_connections"
    ]
    assert list(found) == [5, 4] and found[4].tolist() == reached
    assert list(map(tuple, found[5].tolist())) == list(dict.fromkeys(further))


def test_vector_set_maps_lines_are_resampled_as_torch_does(reference, expected, token):
    torch = pytest.importorskip("torch")

    def lanes(out, **settings):
        settings.update(vector_set_map_layers=["LANE"], vector_set_map_max_elements={"LANE": 9})
        found = reference("vector_set_map", [token], out=out, **settings)[0]["vector_set_map"]
        assert list(found["coords"]) == ["LANE"]
        return found["coords"]["LANE"][0], found["availabilities"]["LANE"][0]

    whole = lanes("whole", vector_set_map_interpolation=None, vector_set_map_max_points={"LANE": 999})
    lines = [torch.from_numpy(points[mask].T)[None].double() for points, mask in zip(*whole)]
    linear = [torch.nn.functional.interpolate(line, 20, mode="linear", align_corners=True)[0].T for line in lines]
    np.testing.assert_allclose(torch.stack(linear), expected["vector_set_map"][token]["coords/LANE/0"][:9], atol=1e-5)
    area = [torch.nn.functional.interpolate(line, 20, mode="area")[0].T for line in lines]
    np.testing.assert_allclose(lanes("area", vector_set_map_interpolation="area")[0], torch.stack(area), atol=1e-5)


def test_plantfs_settings_give_a_part_of_the_default(reference, expected, token):
    settings = {"plantf_radius": 30, "plantf_max_agents": 2, "plantf_future_horizon": 3}
    found, whole = leaves(reference("plantf", [token], **settings)[0]["plantf"]), expected["plantf"][token]
    np.testing.assert_allclose(found["agent/position"], whole["agent/position"][:3, :51], atol=1e-5)
    np.testing.assert_allclose(found["agent/target"], whole["agent/target"][:3, :30], atol=1e-5)
    centres = found["map/point_position"][:, 0]
    assert np.array_equal(found["map/valid_mask"], np.abs(centres).max(axis=-1) < 30)
    # The query's square is aligned with the map, so only what is within the circle is sure to be found.
    near = [part["map/polygon_type"] < 2 for part in (found, whole)]
    near = [part["map/point_position"][lanes, 0] for part, lanes in zip((found, whole), near)]
    near = [lines[np.linalg.norm(lines, axis=-1).min(axis=1) < 25] for lines in near]
    assert 0 < len(near[0]) <= len(centres) < len(whole["map/valid_mask"])
    np.testing.assert_allclose(*near, atol=1e-5)


def test_plantf_is_the_same_among_near_scenarios_as_alone(reference, expected, shared, token):
    [tokens] = [some for some in map(frames, (shared / "nuplan/map-logs").glob("*.db")) if token in some]
    at = tokens.index(token)
    dataset = reference("plantf", tokens[at - 2 : at + 1], flags={"max_failures": 2})
    assert_equal(without_crosswalks(leaves(dataset[token]["plantf"])), without_crosswalks(expected["plantf"][token]))
    assert len(dataset) > 1
