"""From native features on a generated map to batches: in a builder's class, and as the manual's plain tensors."""

import numpy as np
import pytest

pytest.importorskip("shapely")

import featcache as fc
from featcache.recipes.nuplan import ScenarioDataset
from jobs.make_nuplan_map import write_logs_and_maps
from tests.manual import blocks_for
from tests.recipes.nuplan.nuplan_logs import assert_same, build
from tests.recipes.nuplan.nuplan_model import Builder, Feature

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
PADDING_PLANTF, UNWRAPPING = blocks_for(__file__)


class WholeFeature(Feature):
    @classmethod
    def deserialize(cls, serialized):
        return cls(serialized)


class NuplanFeatureBuilder(Builder):
    """With the name and attributes of planTF's."""

    name = "feature"

    def __init__(self, **changed):
        settings = {"radius": 100, "max_agents": 32, "history_horizon": 2, "future_horizon": 8, "sample_interval": 0.1}
        vars(self).update(settings, **changed)

    def get_feature_type(self):
        return WholeFeature

    def get_features_from_scenario(self, scenario):
        raise AssertionError("training computes nothing")


@pytest.fixture(scope="module")
def cache(tmp_path_factory):
    folder = tmp_path_factory.mktemp("native")
    logs, maps = write_logs_and_maps(folder, logs=1, agents=12)
    native = "trajectory,agents,generic_agents,vector_map,vector_set_map,plantf"
    build(folder / "cache", logs, native=native, map_root=maps, limit_total_scenarios=32)
    return folder / "cache"


def test_plantfs_builder_gets_plantf_under_its_own_name_and_in_its_class(cache):
    dataset = fc.open(cache)
    features, targets, _ = ScenarioDataset(dataset, NuplanFeatureBuilder())[5]
    assert (list(features), targets, type(features["feature"])) == (["feature"], {}, WholeFeature)
    assert_same(features["feature"].data, dataset[5]["plantf"])


def test_other_builders_do_not_get_plantf_unasked(cache):
    dataset = fc.open(cache)
    with pytest.raises(fc.UsageError, match="plantf_max_agents: 32 in the cache, 64 in"):
        ScenarioDataset(dataset, NuplanFeatureBuilder(max_agents=64))
    with pytest.raises(fc.UsageError, match="The builders need feature"):
        ScenarioDataset(dataset, NuplanFeatureBuilder(build_reference_line=True))  # PLUTO's
    with pytest.warns(UserWarning, match="Edited may compute something else"):
        ScenarioDataset(dataset, type("Edited", (NuplanFeatureBuilder,), {})())
    with pytest.raises(fc.UsageError, match="plantf has its class in planTF"):
        ScenarioDataset(fc.open(cache, features=["plantf"]))


def last_batch_of(example, cache, monkeypatch):
    pytest.importorskip("torch")
    from featcache.torch import loader

    monkeypatch.chdir(cache.parent)
    scope = {"fc": fc, "loader": lambda *given, **options: loader(*given, **{**options, "shuffle": False})}
    exec(example.code, scope)
    return scope["batch"]


def test_the_default_loader_pads_plantf_and_its_masks_hide_the_padding(cache, monkeypatch):
    batch = last_batch_of(PADDING_PLANTF, cache, monkeypatch)["plantf"]
    samples = [sample["plantf"] for sample in fc.open(cache)]
    for part in ("agent", "map"):
        assert len({len(sample[part]["valid_mask"]) for sample in samples}) > 1
        for row, sample in enumerate(samples):
            for name, array in sample[part].items():
                padded = batch[part][name][row].numpy()
                assert_same(padded[: len(array)], array)
                assert not padded[len(array) :].any()
    assert_same(batch["angle"].numpy(), np.array([sample["angle"] for sample in samples]))


def test_the_manuals_transform_pads_the_devkits_features(cache, monkeypatch):
    batch = last_batch_of(UNWRAPPING, cache, monkeypatch)
    assert (batch["ego"].shape, batch["lanes"].shape) == ((32, 5, 3), (32, 30, 20, 2))
    for row, sample in enumerate(fc.open(cache)):
        assert_same(batch["agents"][row][:, batch["agents_mask"][row]].numpy(), sample["agents"]["agents"][0])
        assert_same(batch["segments"][row][batch["segments_mask"][row]].numpy(), sample["vector_map"]["coords"][0])
