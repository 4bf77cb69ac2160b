import shutil
import sys
import warnings

import numpy as np
import pytest

import featcache as fc

COUNT = 45
needs_zarr = pytest.mark.skipif(sys.version_info < (3, 11), reason="zarr 3 needs Python 3.11")


def sample(number):
    features = {
        "image": np.full((512, 512), number, np.int32),  # large enough for several chunks
        "pose": {"xy": np.array([number, -number], np.float16), "path": np.zeros(number), "seen": number % 2 == 0},
        "speed": number / 2,
        "text": f"é{number}",
        "../up": np.uint64(2**64 - 1 - number),
        "sample": number,
        "parts": [np.zeros(2)],
        **({"early": 1} if number < 40 else {}),
    }
    tags = {"city": "ab"[number % 2], "speed": number, **({"rare": 5, "word": "w"} if number == 3 else {})}
    return fc.Sample(f"k{number}", features, tags)


@pytest.fixture(scope="module")
def cache(tmp_path_factory):
    folder = tmp_path_factory.mktemp("export")
    fc.build(sample, folder, inputs=range(COUNT), workers=1)
    return folder


@pytest.fixture(scope="module")
def exported(cache, cli, tmp_path_factory):
    out = tmp_path_factory.mktemp("exported") / "out.zarr"
    return out, cli("export", cache, out)


@needs_zarr
def test_xarray_opens_it_with_the_values_that_were_built(exported):
    xarray, numbers = pytest.importorskip("xarray"), np.arange(COUNT)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        data = xarray.open_zarr(exported[0], chunks=None).load()
    assert data["image"].dims == ("sample", "image_0", "image_1")
    assert data["image"].encoding["chunks"][0] < COUNT
    assert (data["image"].values == numbers[:, None, None]).all()
    assert (data["image"].dtype, data["pose.xy"].dtype, data["pose.seen"].dtype) == (np.int32, np.float16, bool)
    assert data.coords["key"].values.tolist() == [f"k{number}" for number in numbers]
    wanted = {
        "input": list(map(str, numbers)),
        "pose.xy": np.stack([numbers, -numbers], 1),
        "pose.seen": numbers % 2 == 0,
        "speed": numbers / 2,
        "text": [f"é{number}" for number in numbers],
        "feature..._up": [2**64 - 1 - number for number in range(COUNT)],
        "feature.sample": numbers,
        "city": ["ab"[number % 2] for number in numbers],
        "tag.speed": numbers,
        "rare": np.where(numbers == 3, 5, np.nan),
        "word": ["w" * (number == 3) for number in range(COUNT)],
    }
    assert set(data.data_vars) == {"image", *wanted}
    for name, values in wanted.items():
        np.testing.assert_array_equal(data[name].values.tolist(), values, name)
    assert data["feature..._up"].attrs["long_name"] == "../up"


@needs_zarr
def test_what_is_left_out_is_named_and_leaves_nothing(exported):
    out, result = exported
    assert sorted(result.stdout.splitlines()[1:]) == [
        "Left out early: some samples lack it",
        "Left out parts[]: it lies in a list or tuple",
        "Left out pose.path: its shape varies from (0,) to (44,)",
    ]
    assert not result.stderr
    assert not (out / "early").exists()
    assert list(out.parent.iterdir()) == [out]


@needs_zarr
def test_nothing_is_overwritten(cache, cli, exported):
    for taken in exported[0], cache, cache / "cache.json":
        assert "export overwrites nothing" in cli("export", cache, taken, status=2).stderr
    assert fc.open(cache)[-1]["text"] == "é44"


@needs_zarr
def test_a_damaged_cache_leaves_no_export(cache, cli, tmp_path):
    shutil.copytree(cache, tmp_path / "cache", symlinks=True)
    largest = max(
        (path for path in (tmp_path / "cache/shards").rglob("*") if path.is_file()), key=lambda p: p.stat().st_size
    )
    data = bytearray(largest.read_bytes())
    data[len(data) * 9 // 10] ^= 1
    largest.write_bytes(data)
    assert "checksum" in cli("export", tmp_path / "cache", tmp_path / "out.zarr", status=1).stderr
    assert not (tmp_path / "out.zarr").exists()


def timed(number):
    return fc.Sample(None, {"x": number}, {"nanoseconds": 2**60 + 1, "small": 1} if number else {})


@needs_zarr
def test_a_tag_that_float64_rounds_is_named(cli, tmp_path):
    fc.build(timed, tmp_path / "cache", inputs=range(2), workers=0)
    (warning,) = cli("export", tmp_path / "cache", tmp_path / "out.zarr").stderr.splitlines()
    assert "'nanoseconds', so it is exported as float64" in warning


@needs_zarr
def test_the_real_l5kit_samples(shared, cli, tmp_path):
    xarray, data = pytest.importorskip("xarray"), shared / "data/l5kit"
    fc.build("l5kit", tmp_path / "cache", inputs=data, workers=1)
    cli("export", tmp_path / "cache", tmp_path / "out.zarr")
    found, expected = xarray.open_zarr(tmp_path / "out.zarr", chunks=None), np.load(data / "expected_agents.npz")
    np.testing.assert_array_equal(found["timestamp"], expected["timestamp"])
    positions = found["target_positions"].isel(sample=expected["sample_index"])
    np.testing.assert_allclose(positions, expected["target_positions"], atol=1e-5)


@pytest.mark.skipif(sys.version_info >= (3, 11), reason="zarr 3 is installed")
def test_an_old_python_is_told_what_to_do(cache, cli, tmp_path):
    assert "Python 3.11 or newer" in cli("export", cache, tmp_path / "out.zarr", status=2).stderr
