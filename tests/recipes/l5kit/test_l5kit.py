import json
import subprocess
import sys
from pathlib import Path

import numcodecs
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import featcache as fc
from featcache.recipes.l5kit import L5kit
from tests.recipes.l5kit.l5kit_stores import chosen_agents, plain_sample, random_scene, write_store

JOBS = Path(__file__).parents[3] / "jobs"


def samples_of(path, **options):
    job = L5kit(**options)
    return {sample.key: sample.data for item in job.expand(str(path)) for sample in job.samples(item)}


def assert_same(sample, wanted):
    for name, value in wanted.items():
        assert np.shape(sample[name]) == np.shape(value), name
        np.testing.assert_allclose(sample[name], value, atol=1e-5, rtol=0, err_msg=name)


@pytest.mark.parametrize(("kind", "reference"), [("agent", "expected_agents.npz"), ("ego", "expected_ego.npz")])
def test_the_real_store_gives_l5kits_samples(shared, tmp_path, cli, kind, reference):
    data = shared / "data/l5kit"
    cli("build", "l5kit", "--inputs", data / "single_scene.zarr", "--out", tmp_path, "--set", f"kind={kind}")
    samples, expected = list(fc.open(tmp_path)), dict(np.load(data / reference))
    for name in "frame_index", "track_id", "timestamp":
        assert [sample[name] for sample in samples] == expected[name].tolist()
    for name in samples[0].keys() - {"frame_index", "track_id", "timestamp"}:
        values = np.array([samples[index][name] for index in expected["sample_index"]])
        assert (values.dtype, values.shape) == (expected[name].dtype, expected[name].shape), name
        np.testing.assert_allclose(values, expected[name], atol=1e-5, rtol=0, err_msg=name)


def test_the_rule_holds_for_other_minima_on_the_real_store(shared):
    before, after = np.load(shared / "data/l5kit/expected_agents.npz")["run_lengths"].T
    samples = samples_of(shared / "data/l5kit", min_frame_history=1, min_frame_future=10)
    assert len(samples) == ((before >= 1) & (after >= 10)).sum()


@settings(max_examples=15)
@given(
    seed=st.integers(0, 1000),
    lengths=st.lists(st.integers(1, 25), min_size=1, max_size=3),
    chunks=st.tuples(st.integers(1, 3), st.integers(7, 60), st.integers(20, 300)),
    window=st.tuples(st.integers(0, 12), st.integers(0, 30)),
    minima=st.sampled_from([(10, 1), (0, 1), (1, 0), (2, 5)]),
    threshold=st.sampled_from([0.5, 0.25]),
)
def test_samples_equal_a_plain_reading_of_the_rules(tmp_path_factory, seed, lengths, chunks, window, minima, threshold):
    scenes = [random_scene(seed + number, length, trouble=0.03) for number, length in enumerate(lengths)]
    store = write_store(tmp_path_factory.mktemp("l5kit") / "s.zarr", scenes, chunks=chunks)
    wanted = {
        f"s/{number}/{step}/{track}": plain_sample(scene, step, track, *window)
        for number, scene in enumerate(scenes)
        for step, track in chosen_agents(scene, *minima, threshold)
    }
    samples = samples_of(
        store,
        history_num_frames=window[0],
        future_num_frames=window[1],
        min_frame_history=minima[0],
        min_frame_future=minima[1],
        filter_agents_threshold=threshold,
    )
    assert list(samples) == list(wanted)
    for key in wanted:
        assert_same(samples[key], wanted[key])


def test_an_agent_that_vanishes_and_returns_is_available_again(tmp_path):
    frames, agents = random_scene(0, length=30, tracks=1, trouble=0)
    agents["track_id"][15:18] = 99
    agents["label_probabilities"][20] = 0  # no sample there, yet available as a target
    samples = samples_of(write_store(tmp_path / "s.zarr", [(frames, agents)]))
    assert list(samples) == [f"s/0/{step}/1" for step in range(10, 14)]
    sample = samples["s/0/12/1"]
    assert sample["target_availabilities"].tolist() == [1] * 2 + [0] * 3 + [1] * 12 + [0] * 33
    assert not sample["target_positions"][2:5].any()


def test_scenes_without_agents_or_frames(tmp_path):
    empty = random_scene(0, length=3, tracks=0)
    store = write_store(tmp_path / "s.zarr", [empty, random_scene(0, length=0), empty])
    assert samples_of(store) == {}
    assert list(samples_of(store, kind="ego")) == [f"s/{scene}/{step}/ego" for scene in (0, 2) for step in range(3)]


@pytest.mark.parametrize(
    ("compressor", "filters"),
    [
        (None, ()),
        (numcodecs.Zlib(), ()),
        (numcodecs.GZip(), ()),
        (numcodecs.LZ4(), ()),
        (numcodecs.Blosc("zstd", shuffle=2), ()),
        (numcodecs.Zstd(), (numcodecs.Shuffle(4), numcodecs.CRC32())),
    ],
)
def test_other_compressors(tmp_path, compressor, filters):
    scene = random_scene(1)
    samples = samples_of(write_store(tmp_path / "s.zarr", [scene], compressor, filters))
    assert len(samples) == len(chosen_agents(scene)) > 0
    step, track = chosen_agents(scene)[-1]
    assert_same(samples[f"s/0/{step}/{track}"], plain_sample(scene, step, track))


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    """A folder of two stores, the scenes of each, and the cache of their ego samples."""
    folder = tmp_path_factory.mktemp("l5kit")
    scenes = {"train": [random_scene(seed, 4, 1) for seed in range(23)], "validate": [random_scene(50, 4, 1)]}
    for name in scenes:
        write_store(folder / f"scenes/{name}.zarr", scenes[name])
    (folder / "scenes/mask.npz").touch()
    fc.build(L5kit(kind="ego"), folder / "cache", inputs=folder / "scenes", workers=2)
    return folder, scenes, fc.open(folder / "cache")


def test_inputs_are_ranges_of_scenes(built):
    _, scenes, ds = built
    wanted = {
        f"{name}/{number}/{step}/ego": plain_sample(scene, step, -1)
        for name in scenes
        for number, scene in enumerate(scenes[name])
        for step in range(4)
    }
    assert ds.tags["key"].to_pylist() == list(wanted)
    assert len(set(ds.tags["input"].to_pylist())) == 4
    assert len(ds.filter(scene_index=22)) == 4
    for key in wanted:
        assert_same(ds[key], wanted[key])


def test_batches(built):
    pytest.importorskip("torch")
    from featcache.torch import collate

    batch = collate(built[2].__getitems__([0, 1, 2]))
    assert batch["target_positions"].shape == (3, 50, 2)
    assert batch["target_availabilities"].sum(1).tolist() == [3, 2, 1]
    assert batch["track_id"].tolist() == [-1] * 3


def test_a_changed_chunk_is_noticed_and_l5kits_mask_is_not(built):
    folder, scenes, _ = built
    (folder / "scenes/train.zarr/agents_mask").mkdir()
    frames = scenes["validate"][0][0].copy()
    frames["timestamp"] = 7
    other = write_store(folder / "other.zarr", [(frames, scenes["validate"][0][1])])
    (other / "frames/0").replace(folder / "scenes/validate.zarr/frames/0")
    assert fc.build(L5kit(kind="ego"), folder / "cache", inputs=folder / "scenes", workers=1).computed == 4
    assert fc.open(folder / "cache")[-1]["timestamp"] == 7


def described(**changes):
    return lambda path: path.write_text(json.dumps({**json.loads(path.read_text()), **changes}))


@pytest.mark.parametrize(
    ("file", "damage", "message"),
    [
        ("agents/1", Path.unlink, "agents/1 is missing"),
        ("agents/0", lambda path: path.write_bytes(path.read_bytes()[:-9]), "agents/0 is cut off"),
        ("frames/0", lambda path: path.write_bytes(b""), "frames/0 is cut off"),
        ("scenes/.zarray", Path.unlink, "scenes/.zarray is missing"),
        ("frames/.zarray", lambda path: path.write_text("{"), "does not describe l5kit's frames"),
        ("agents/.zarray", described(dtype="<f4"), "does not describe l5kit's agents"),
        ("agents/.zarray", described(dtype=[["yaw", "<f4"]]), "lack centroid"),
        ("agents/.zarray", described(chunks=[171]), "does not hold 171 records"),
        ("agents/.zarray", described(shape=[10]), "has 10 rows"),
        ("agents/.zarray", described(compressor={"id": "unheard-of"}), "unheard-of"),
        ("agents/.zarray", described(filters=[{"id": "pickle"}]), "would run code"),
    ],
)
def test_a_bad_file_is_named(tmp_path, file, damage, message):
    store = write_store(tmp_path / "s.zarr", [random_scene(0)])
    damage(store / file)
    with pytest.raises(fc.Error, match=message):
        samples_of(store)


@pytest.mark.parametrize(
    "options",
    [
        {"kind": "Ego"},
        {"future_num_frames": -1},
        {"min_frame_history": 0, "min_frame_future": 0},
        {"filter_agents_threshold": 2},
    ],
)
def test_bad_settings_are_refused(options):
    with pytest.raises(fc.UsageError, match=next(iter(options))):
        L5kit(**options)


def test_the_example_caches_a_dataset_that_will_not_pickle(tmp_path):
    subprocess.run([sys.executable, f"{JOBS}/cache_a_dataset.py", tmp_path], check=True)
    ds = fc.open(tmp_path)
    assert [sample["radius"] for sample in ds] == [index / 1200 for index in range(1200)]
    assert [int(ds[key]["image"].sum()) for key in ("0", "300", "700", "1199")] == [0, 1, 5, 9]


def test_a_store_with_another_datasets_labels_is_refused(tmp_path):
    frames, agents = random_scene(0)
    other = np.zeros(len(agents), [*agents.dtype.descr[:-1], ("label_probabilities", "<f4", 5)])
    write_store(tmp_path / "a.zarr", [(frames, other)])
    (item,) = L5kit().expand(str(tmp_path))
    with pytest.raises(fc.Error, match="agents has fewer labels"):
        list(L5kit().samples(item))
    assert len(list(L5kit(kind="ego").samples(item))) == len(frames)
