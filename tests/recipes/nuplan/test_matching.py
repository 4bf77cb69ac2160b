"""`ScenarioDataset` refuses builders that are not its cache's, and says nothing of those that are."""

import enum
import shutil
import sys
import types
from pathlib import Path

import fsspec
import pytest

import featcache as fc
from featcache.recipes.nuplan import ScenarioDataset
from jobs.make_nuplan_logs import write_logs
from tests.recipes.nuplan import nuplan_model
from tests.recipes.nuplan.nuplan_logs import build
from tests.recipes.nuplan.nuplan_model import Builder, Feature

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
TWO = {"limit_total_scenarios": 2}
SCENARIO = types.SimpleNamespace(token="00ff")
Kind = enum.Enum("Kind", ["VEHICLE", "PEDESTRIAN"])


class Grid:
    def __init__(self, cell):
        self.cell, self._drawn = cell, {}

    def draw(self, token):
        drawn = self._drawn
        drawn[token] = self.cell


class Near(Builder):
    name = "near"

    def __init__(self, radius=50, method="linear", layers=("LANE",), most=None, cell=0.5, maps="/maps", device="cpu"):
        self.set_radius(radius)
        self.method, self.layers, self.most, self.grid = method, layers, most or {"LANE": 30}, Grid(cell)
        self.maps, self.device, self.api_key = maps, device, f"secret-of-{id(self)}"
        self.calls, self.seen, self.route = 0, [], None

    def set_radius(self, radius):
        self.radius = radius

    def get_features_from_scenario(self, scenario):
        self._remember(scenario.token)
        return Feature(self.radius)

    def _remember(self, token):
        self.calls += 1
        self.seen.append(token)
        self.route, self.last = {"blocks": [1]}, token
        self.grid.draw(token)


class Renamed(Near):
    pass


def like_the_devkits(name, **attributes):
    builder = Near.__new__(Near)
    vars(builder).update(attributes, name=name)
    return builder


def trajectory(poses=16, horizon=8.0):
    return like_the_devkits("trajectory", _num_future_poses=poses, _time_horizon=horizon)


def agents(poses=4, horizon=1.5, kind=Kind.VEHICLE):
    return like_the_devkits("agents", num_past_poses=poses, past_time_horizon=horizon, object_type=kind)


def generic_agents(*kinds):
    return like_the_devkits("generic_agents", num_past_poses=4, past_time_horizon=1.5, agent_features=list(kinds))


@pytest.fixture(scope="module")
def logs(tmp_path_factory):
    return write_logs(tmp_path_factory.mktemp("logs"), logs=2, seconds=40, agents=1)


@pytest.fixture(scope="module")
def caches(logs, tmp_path_factory):
    folder = tmp_path_factory.mktemp("caches")
    build(folder / "near", logs[0], builders=Near(), **TWO)
    build(folder / "far", logs[1], builders=Near(120), **TWO)
    build(folder / "native", logs[0], agent_features=["VEHICLE", "BICYCLE"], **TWO)
    return folder


@pytest.mark.parametrize(
    ("cache", "builder", "message"),
    [
        ("near", Near(120), "near, Near.radius: 50 in the cache, 120 here"),
        ("near", Renamed(120), "Renamed.radius: 50 in the cache, 120 here"),
        ("near", Near(method="area"), "Near.method: 'linear' in the cache, 'area' here"),
        ("near", Near(layers=["LANE", "STOP_LINE"]), "['LANE'] in the cache, ['LANE', 'STOP_LINE'] here"),
        ("near", Near(most={"LANE": 30, "ROUTE": 9}), "Near.most['ROUTE']: absent in the cache, 9 here"),
        ("near", Near(cell=0.2), "Near.grid.cell: 0.5 in the cache, 0.2 here"),
        ("native", trajectory(poses=8), "trajectory, future_poses: 16 in the cache, 8 in"),
        ("native", trajectory(horizon=4.0), "future_horizon: 8.0 in the cache, 4.0 in"),
        ("native", agents(poses=5), "past_poses: 4 in the cache, 5 in"),
        ("native", agents(horizon=2.0), "past_horizon: 1.5 in the cache, 2.0 in"),
        ("native", agents(kind=Kind.PEDESTRIAN), "object_type: 'VEHICLE' in the cache, 'PEDESTRIAN' in"),
        ("native", generic_agents("VEHICLE"), "['VEHICLE', 'BICYCLE'] in the cache, ['VEHICLE'] in"),
    ],
)
def test_other_settings_are_refused(caches, cache, builder, message):
    with pytest.raises(fc.UsageError) as refusal:
        ScenarioDataset(fc.open(caches / cache)[1:], builder)
    assert message in str(refusal.value) and "secret" not in str(refusal.value)


def test_the_same_settings_raise_no_alarm(caches):
    used = Near()
    used.get_features_from_scenario(SCENARIO)
    for builder in (used, Near(50.0, layers=["LANE"], device="cuda:1")):
        assert ScenarioDataset(fc.open(caches / "near"), builder)[0][0]["near"].data == 50
    native = [trajectory(), agents(), generic_agents("BICYCLE", "VEHICLE")]
    assert len(ScenarioDataset(fc.open(caches / "native"), native)) == 2


@pytest.mark.parametrize(
    ("cache", "builder", "message"),
    [
        ("near", Near(maps="/other/maps"), "Near.maps differs"),
        ("near", Renamed(), "built by Near, and this is Renamed"),
        ("native", like_the_devkits("agents"), "not the devkit's builder"),
    ],
)
def test_what_may_differ_gets_a_warning(caches, cache, builder, message):
    with pytest.warns(UserWarning, match=message):
        ScenarioDataset(fc.open(caches / cache), builder)


def test_each_cache_that_a_view_has_samples_of_is_checked(caches):
    both = fc.concat([fc.open(caches / "near"), fc.open(caches / "far")])
    assert len(ScenarioDataset(both[:2], Near())) == len(ScenarioDataset(both.subset([3, 2]), Near(120))) == 2
    with pytest.raises(fc.UsageError, match=r"far was built with(?s:.*)120 in the cache, 50 here"):
        ScenarioDataset(both, Near())


def test_the_manifest_counts_until_a_rebuild_is_indexed_and_keep_accepts_both(caches, logs, tmp_path):
    cache = shutil.copytree(caches / "near", tmp_path / "cache")
    options = {"inputs": logs[0], "settings": {"builders": Near(120), **TWO}, "workers": 1}
    fc.build("nuplan", cache, rebuild=True, node_rank=0, num_nodes=2, **options)
    with pytest.raises(fc.UsageError, match="50 in the cache, 120 here"):
        ScenarioDataset(fc.open(cache), Near(120))
    kept = build(cache, logs[0], builders=Near(7), flags={"keep": True}, **TWO)
    assert len(ScenarioDataset(kept, Near(7))) == len(ScenarioDataset(kept, Near(120))) == 2


def test_an_object_store_is_checked_as_a_disk_is(caches):

    fsspec.filesystem("memory").put(str(caches / "near"), "/matching", recursive=True)
    with pytest.raises(fc.UsageError, match="50 in the cache, 120 here"):
        ScenarioDataset(fc.open("memory://matching"), Near(120))


def test_a_web_server_shows_only_that_settings_are_the_same(caches):
    pytest.importorskip("aiohttp")
    from tests.storage.servers import web_server

    with web_server(caches) as url:
        for cache, same, other in [("near", Near(), Near(120)), ("native", agents(), agents(poses=5))]:
            assert len(ScenarioDataset(fc.open(f"{url}/{cache}"), same)) == 2
            with pytest.warns(UserWarning, match="settings cannot be read here"):
                ScenarioDataset(fc.open(f"{url}/{cache}"), other)


def test_a_modules_mode_is_no_setting_but_those_of_its_layers_are(logs, tmp_path):
    torch = pytest.importorskip("torch")

    class Pooled(torch.nn.Module, Builder):
        name = "pooled"

        def __init__(self, size=2):
            super().__init__()
            self.layers = torch.nn.Sequential(torch.nn.Dropout(), torch.nn.MaxPool1d(size, 1))

        def get_features_from_scenario(self, scenario):
            return Feature(0)

    dataset = build(tmp_path, logs[0], builders=Pooled(), **TWO)
    assert len(ScenarioDataset(dataset, Pooled().eval())) == 2
    with pytest.raises(fc.UsageError, match="kernel_size: 2 in the cache, 3 here"):
        ScenarioDataset(dataset, Pooled(3))


COSTLY = """
from costmap import cost

class Costly(Builder):
    name = "costly"
    radius = 50

    def get_features_from_scenario(self, scenario):
        return Feature(cost() * self.radius)

costly = Costly()
"""


def test_a_builders_helpers_and_constants_count_under_any_module_name(logs, tmp_path, monkeypatch):
    def write(name, helper="1", radius="50"):
        monkeypatch.delitem(sys.modules, "costmap", raising=False)
        (tmp_path / "costmap.py").write_text(f"def cost():\n    return {helper}\n")
        (tmp_path / name).write_text(Path(nuplan_model.__file__).read_text() + COSTLY.replace("50", radius))
        return f"{tmp_path / name}:costly"

    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    dataset = build(tmp_path / "cache", logs[0], builders=write("first.py"), **TWO)
    assert ScenarioDataset(dataset, write("second.py"))[0][0]["costly"].data == 50
    with pytest.raises(fc.UsageError, match=r"Costly\.radius: 50 → 120"):
        ScenarioDataset(dataset, write("third.py", radius="120"))

    edited = write("fourth.py", helper="22")
    with pytest.warns(UserWarning, match=r"its code has changed: costmap\.cost"):
        ScenarioDataset(dataset, edited)
    with pytest.raises(fc.BuildError, match=r"costmap\.cost"):
        build(tmp_path / "cache", logs, builders=edited)
    dataset = build(tmp_path / "cache", logs, builders=edited, flags={"rebuild": True}, limit_total_scenarios=4)
    assert [features["costly"].data for features, _, _ in ScenarioDataset(dataset, edited).__getitems__(range(4))] == [
        1100
    ] * 4
    del sys.modules["costmap"]
