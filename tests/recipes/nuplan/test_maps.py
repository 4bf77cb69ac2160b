"""Maps that are odd, changed, missing or damaged, and the choice of features. The maps are the reference's, edited."""

import os
import shutil
import sqlite3
import struct
from contextlib import closing
from types import SimpleNamespace

import numpy as np
import pytest

import featcache as fc
from featcache.recipes.nuplan import NuPlan, ScenarioDataset
from featcache.recipes.nuplan.matching import check_builders
from tests.recipes.nuplan.nuplan_logs import assert_same, build, copy_of, sql
from tests.recipes.nuplan.nuplan_model import Goal, Scene

shapely = pytest.importorskip("shapely")
pytest.importorskip("pyproj")

ALL = ["vector_map", "vector_set_map", "plantf"]
VEGAS, BOSTON = "us-nv-las-vegas-strip", "us-ma-boston"
TOKENS = ["ebadf8bd6664de12", "0145dcf4efc48f26"]  # in Las Vegas, with routes that planTF can use
IN_BOSTON = "5d3c54f5e518bf15"


class Maps:
    """A copy of the reference's maps, and builds on it."""

    def __init__(self, shared, folder):
        self.root = shutil.copytree(shared / "nuplan/maps", folder / "maps", copy_function=shutil.copyfile)
        for path in [self.root, *self.root.rglob("*")]:
            path.chmod(0o755)
        self.logs = shared / "nuplan/map-logs"
        self.out = folder / "cache"

    def file(self, city=VEGAS):
        return next((self.root / city).glob("*/map.gpkg"))

    def edit(self, script, city=VEGAS, **functions):
        with closing(sqlite3.connect(self.file(city))) as db:
            for (trigger,) in db.execute("SELECT name FROM sqlite_master WHERE type = 'trigger'").fetchall():
                db.execute(f"DROP TRIGGER {trigger}")  # they call GDAL's functions
            for name, function in functions.items():
                db.create_function(name, 1, function)
            db.executescript(script)

    def reshape(self, change, layers=None, **form):
        layers = layers or [name for (name,) in sql(self.file(), "SELECT table_name FROM gpkg_geometry_columns")]
        script = "".join(f"UPDATE {layer} SET geom = changed(geom);" for layer in layers)
        self.edit(script, changed=lambda blob: packed(change(shapely.from_wkb(blob[40:])), **form))

    def settings(self, native=ALL, tokens=TOKENS, **more):
        return {"native": native, "map_root": str(self.root), "scenario_tokens": tokens, **more}

    def run(self, *settings, flags=(), **more):
        options = {"inputs": self.logs, "settings": self.settings(*settings, **more), "workers": 0, **dict(flags)}
        return fc.build("nuplan", self.out, **options)

    def build(self, *settings, **more):
        self.run(*settings, **more)
        return fc.open(self.out)


def packed(geometry, envelope=0, order=1):
    """A GeoPackage geometry, by the standard: magic, version, flags, coordinate system, envelope, ISO WKB."""
    west, south, east, north = geometry.bounds
    numbers = [west, east, south, north, 0, 99][: (0, 4, 6)[envelope]]
    header = struct.pack(f"{'><'[order]}2sBBi{len(numbers)}d", b"GP", 0, envelope << 1 | order, 4326, *numbers)
    return header + shapely.to_wkb(geometry, flavor="iso", byte_order=order)


def as_multi(geometry, *more):
    return (shapely.MultiPolygon if geometry.geom_type == "Polygon" else shapely.MultiLineString)([geometry, *more])


@pytest.fixture
def maps(shared, tmp_path):
    return Maps(shared, tmp_path)


@pytest.fixture(scope="module")
def plain(shared, tmp_path_factory):
    return Maps(shared, tmp_path_factory.mktemp("plain")).build()


@pytest.mark.parametrize(
    ("change", "form"),
    [
        (lambda geometry: shapely.force_3d(geometry, 612.5), {"envelope": 2}),
        (as_multi, {"envelope": 0}),
        (lambda geometry: as_multi(shapely.force_3d(geometry, -3)), {"envelope": 1, "order": 0}),
    ],
)
def test_heights_multi_geometries_and_other_headers_change_nothing(maps, plain, change, form):
    maps.reshape(change, **form)
    assert_same(list(maps.build()), list(plain))


def test_more_layers_columns_and_empty_rows_change_nothing(maps, plain):
    maps.edit(
        """
        CREATE TABLE dubins_nodes (fid INTEGER PRIMARY KEY, geom BLOB);
        INSERT INTO dubins_nodes VALUES (1, x'00');
        INSERT INTO gpkg_geometry_columns VALUES ('dubins_nodes', 'geom', 'POINT', 0, 0, 0);
        ALTER TABLE lanes_polygons ADD COLUMN creator_id TEXT;
        ALTER TABLE crosswalks RENAME COLUMN geom TO shape;
        UPDATE gpkg_geometry_columns SET column_name = 'shape' WHERE table_name = 'crosswalks';
        INSERT INTO crosswalks VALUES (1, NULL), (2, empty(0));
        INSERT INTO stop_polygons (fid) VALUES (3);
        INSERT INTO lanes_polygons (fid) VALUES (4);
        INSERT INTO lane_connectors (fid) VALUES (5);
        INSERT INTO baseline_paths (fid) VALUES (6);
        INSERT INTO boundaries (fid) VALUES (7);
        INSERT INTO lane_groups_polygons (fid) VALUES (8);
        INSERT INTO lane_group_connectors (fid) VALUES (9);
        INSERT INTO gen_lane_connectors_scaled_width_polygons (fid) VALUES (10);
        """,
        empty=lambda _: b"GP\0\x11" + struct.pack("<i", 4326) + shapely.Polygon().wkb,
    )
    assert_same(list(maps.build()), list(plain))


def test_null_speed_limits_and_empty_layers_give_none_of_those(maps, plain):
    maps.edit(
        "UPDATE lanes_polygons SET speed_limit_mps = NULL; UPDATE lane_connectors SET speed_limit_mps = NULL;"
        "DELETE FROM crosswalks; DELETE FROM stop_polygons"
    )
    for sample, before in zip(maps.build(), plain):
        now, old = sample["plantf"]["map"], before["plantf"]["map"]
        assert old["polygon_has_speed_limit"].any() and 2 in old["polygon_type"]
        assert not now["polygon_has_speed_limit"].any() and not now["polygon_speed_limit"].any()
        assert_same(now["point_position"], old["point_position"][old["polygon_type"] < 2])
        assert not any(sample["vector_set_map"]["availabilities"][name][0].any() for name in ("CROSSWALK", "STOP_LINE"))


def test_a_polygon_of_several_parts_serves_unless_its_outline_is_needed(maps, plain):
    far = shapely.box(-115.5, 36.5, -115.4999, 36.5001)
    maps.reshape(lambda polygon: as_multi(polygon, far), ["lanes_polygons", "lane_groups_polygons"])
    assert_same(list(maps.build()), list(plain))
    maps.reshape(lambda polygon: as_multi(polygon, far), ["stop_polygons"])
    with pytest.raises(
        fc.BuildError, match=r"map.gpkg has no usable polygon of one part for the STOP_LINE element \d+"
    ):
        maps.build(flags={"rebuild": True})


@pytest.mark.parametrize(
    ("script", "message"),
    [
        ("DROP TABLE boundaries", "no such table: boundaries"),
        ("DELETE FROM gpkg_geometry_columns WHERE table_name = 'crosswalks'", "lacks the layer crosswalks"),
        ("ALTER TABLE lane_connectors RENAME COLUMN exit_lane_fid TO other", "no such column: exit_lane_fid"),
        ("DELETE FROM meta", "names no projectedCoordSystem"),
        ("UPDATE meta SET value = 'epsg:1'", "its coordinates cannot be projected"),
        ("UPDATE boundaries SET geom = 'text' WHERE fid % 9 = 0", "a geometry in boundaries has no GeoPackage header"),
        ("UPDATE crosswalks SET geom = substr(geom, 1, 60)", "a geometry in crosswalks cannot be read"),
        ("UPDATE baseline_paths SET geom = NULL", r"no usable centreline for the lane \d+"),
        ("UPDATE lanes_polygons SET left_boundary_fid = NULL", r"no usable line for the LEFT_BOUNDARY element \d+"),
        (
            "DELETE FROM gen_lane_connectors_scaled_width_polygons",
            r"no usable polygon for the lane or lane connector \d+",
        ),
    ],
)
def test_a_damaged_map_is_named_with_its_fault(maps, script, message):
    maps.edit(script)
    with pytest.raises(fc.BuildError, match=f"{maps.file()}.*{message}"):
        maps.build()


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (os.remove, "Cannot read the map .*map.gpkg: No such file"),
        (lambda path: os.truncate(path, 9000), "map.gpkg is cut off: it has 9,000 of"),
        (lambda path: path.write_text("<html>"), "map.gpkg is no SQLite database, so it cannot be a nuPlan map"),
    ],
)
def test_an_unreadable_map_fails_its_city_alone_until_it_is_back(maps, damage, message):
    file = maps.file(BOSTON)
    whole = file.read_bytes()
    damage(file)
    assert len(maps.build(["vector_map"])) == 2
    with pytest.raises(fc.BuildError, match=message):
        maps.build(["vector_map"], [*TOKENS, IN_BOSTON])
    file.write_bytes(whole)
    report = maps.run(["vector_map"], [*TOKENS, IN_BOSTON])
    assert (report.samples, report.computed) == (3, 1)


def test_nodes_that_start_together_name_the_map_that_one_lacks(maps, tmp_path, monkeypatch):
    whole = maps.file(BOSTON).read_bytes()
    maps.file(BOSTON).write_text("<html>")
    maps.run(["vector_map"])
    maps.file(BOSTON).write_bytes(whole)
    theirs, maps.out, setup = maps.out / "plans", tmp_path / "shared", NuPlan.setup

    def meet_the_other_node(job):
        if (maps.out / "plans").is_dir():
            shutil.copytree(theirs, maps.out / "plans", dirs_exist_ok=True)
        setup(job)

    monkeypatch.setattr(NuPlan, "setup", meet_the_other_node)
    with pytest.raises(fc.BuildError, match=rf"Another node is building .*\(it cannot read map_contents.{BOSTON}\)"):
        maps.run(["vector_map"], flags={"elastic": True})


def test_an_index_must_be_whole_and_name_the_logs_city(maps):
    index = maps.root / "nuplan-maps-v1.0.json"
    index.write_text('{"us-ma-boston": {"version": "9.12.1817"}}')
    with pytest.raises(fc.BuildError, match=f"The log's map is {VEGAS}, which {index} lacks"):
        maps.build()
    index.write_text('{"us-ma-boston": {"vers')
    with pytest.raises(fc.UsageError, match=f"{index} should give each city's version"):
        maps.build()


def test_a_worker_prepares_only_the_maps_that_it_needs_and_each_once(maps, monkeypatch):
    from featcache.recipes.nuplan.maps.city import City

    prepared, prepare = [], City.__init__
    monkeypatch.setattr(City, "__init__", lambda city, package: prepared.append(package.path) or prepare(city, package))
    assert len(maps.build(ALL[:2], [*TOKENS, IN_BOSTON], ego_route_radius=90)) >= 2
    assert sorted(prepared) == [maps.file(BOSTON), maps.file(VEGAS)]


def test_a_changed_map_is_noticed_and_a_copied_one_is_not(maps, tmp_path):
    native = ["trajectory", "plantf"]
    assert maps.build(native)[0]["plantf"]["map"]["polygon_speed_limit"].max() > 1
    maps.root = shutil.move(maps.root, tmp_path / "moved")
    maps.edit("DELETE FROM walkways; VACUUM")
    assert maps.run(native).computed == 0

    stamp = maps.file().stat()
    maps.edit("UPDATE lanes_polygons SET speed_limit_mps = 1; UPDATE lane_connectors SET speed_limit_mps = 1")
    os.utime(maps.file(), ns=(stamp.st_atime_ns, stamp.st_mtime_ns))
    with pytest.raises(fc.BuildError, match=f"plantf.*{VEGAS}(?s:.*)--rebuild") as refusal:
        maps.build(native)
    assert "trajectory" not in str(refusal.value) and BOSTON not in str(refusal.value)
    assert maps.build(native, flags={"rebuild": True})[0]["plantf"]["map"]["polygon_speed_limit"].max() == 1


def test_every_changed_map_is_named(maps):
    maps.build(["vector_map"])
    for city in VEGAS, BOSTON:
        maps.edit("UPDATE lanes_polygons SET speed_limit_mps = 1", city)
    with pytest.raises(fc.BuildError) as refusal:
        maps.build(["vector_map"])
    assert all(f"map_contents.{city}: " in str(refusal.value) for city in (VEGAS, BOSTON))


def test_a_change_is_noticed_after_the_map_was_away_and_by_a_job_that_is_used_again(maps):
    job = NuPlan(**maps.settings())
    fc.build(job, maps.out, inputs=maps.logs, workers=0)
    file = maps.file()
    file.rename(maps.root / "away")
    assert maps.run(flags={"keep": True}).computed == 0
    (maps.root / "away").rename(file)
    maps.edit("DELETE FROM crosswalks")
    with pytest.raises(fc.BuildError, match=f"{VEGAS}(?s:.*)--rebuild"):
        fc.build(job, maps.out, inputs=maps.logs, workers=0)


def test_a_map_that_changes_during_a_build_is_not_used(maps, monkeypatch):
    monkeypatch.setattr(NuPlan, "setup", lambda job: maps.edit("DELETE FROM crosswalks"))
    with pytest.raises(fc.BuildError, match="has changed since this build began"):
        maps.build()


def test_nothing_is_written_into_the_map_root(maps, cli):
    def listing():
        return {path: path.stat().st_mtime_ns for path in [maps.root, *maps.root.rglob("*")]}

    maps.edit("PRAGMA journal_mode = WAL")  # where even a reader makes files, unless it takes care
    before = listing()
    settings = ["--set", f"native={','.join(ALL)}", "--set", f"scenario_tokens={','.join(TOKENS)}"]
    cli("build", "nuplan", "--inputs", maps.logs, "--out", maps.out, *settings, env={"NUPLAN_MAPS_ROOT": maps.root})
    assert fc.open(maps.out).features == ALL and listing() == before


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"native": ["raster"]}, "native takes trajectory, .*plantf; got raster"),
        ({"native": []}, "got none"),
        ({"map_root": None}, "vector_map needs nuPlan's maps. Add --set map_root"),
        ({"map_version": "v2"}, "there is no .*v2.json"),
        ({"native": ["vector_map"], "plantf_radius": 50}, "plantf_radius .* does not name plantf"),
        ({"vector_map_radius": 0}, "vector_map_radius should be a number of metres above 0"),
        ({"vector_map_scales": [0]}, "hops from 1 up"),
        ({"vector_set_map_layers": ["KERB"]}, "takes LANE, .*; got KERB"),
        ({"vector_set_map_layers": ["LEFT_BOUNDARY"]}, "needs LANE"),
        ({"vector_set_map_max_points": {"LANE": 1}}, "counts from 2 up"),
        ({"vector_set_map_interpolation": "cubic"}, "linear, area or none"),
        ({"plantf_sample_interval": 1}, "planTF needs 21 steps or more"),
    ],
)
def test_wrong_settings_are_refused(shared, monkeypatch, settings, message):
    monkeypatch.delenv("NUPLAN_MAPS_ROOT", raising=False)
    with pytest.raises(fc.UsageError, match=message):
        NuPlan(**{"native": ALL, "map_root": str(shared / "nuplan/maps"), **settings})


def test_native_features_and_builders_share_a_cache(maps, plain):
    maps.build(["plantf"])
    dataset = maps.build(["plantf", "trajectory"], builders=[Scene()], flags={"workers": 1})
    assert dataset.features == ["plantf", "trajectory", "scene"]
    assert_same([sample["plantf"] for sample in dataset], [sample["plantf"] for sample in plain])


def test_builders_join_the_default_features_that_a_cache_has(maps):
    tokens = list(TOKENS)

    def features(builders, native=None, **flags):
        return build(
            maps.out, maps.logs, builders=builders, native=native, scenario_tokens=tokens, flags=flags
        ).features

    default = ["trajectory", "agents", "generic_agents"]
    assert features(None) == default
    tokens.append(IN_BOSTON)
    assert features([Goal()]) == [*default, "goal"]
    assert fc.open(maps.out)[IN_BOSTON]["trajectory"]["data"].shape == (16, 3)
    assert features([Goal(2.0)], rebuild=True) == [*default, "goal"]
    assert features([Goal(2.0)], native=[], prune=True) == ["goal"]
    assert features([Goal(2.0)]) == ["goal"]
    assert features(None, rebuild=True) == default
    assert features([Goal()], rebuild=True) == ["goal"]


def test_a_name_is_native_or_a_builders_but_not_both(maps):
    builder = SimpleNamespace(get_feature_unique_name=lambda: "vector_map", get_features_from_scenario=None)
    with pytest.raises(fc.UsageError, match="vector_map is both in `native` and among the builders"):
        maps.build(builders=[builder])


@pytest.mark.parametrize(
    ("name", "attributes", "other", "message"),
    [
        ("vector_map", {"_radius": 50, "_connection_scales": [1, 2, 3, 4]}, {"_connection_scales": None}, "scales"),
        (
            "vector_set_map",
            {
                "radius": 35,
                "interpolation_method": "linear",
                "map_features": ["LANE", "LEFT_BOUNDARY", "RIGHT_BOUNDARY", "STOP_LINE", "CROSSWALK", "ROUTE_LANES"],
            },
            {"map_features": ["LANE"]},
            "vector_set_map_layers",
        ),
    ],
)
def test_training_refuses_a_builder_with_other_settings(plain, name, attributes, other, message):
    layers = attributes.get("map_features", [])
    elements = {layer: 20 if layer in ("STOP_LINE", "CROSSWALK") else 30 for layer in layers}
    methods = {
        "get_feature_unique_name": lambda: name,
        "get_feature_type": lambda: dict,
        "get_features_from_scenario": 0,
    }
    attributes = {**attributes, **methods, "max_elements": elements, "max_points": dict.fromkeys(layers, 20)}
    assert len(ScenarioDataset(plain, [SimpleNamespace(**attributes)])) == 2
    with pytest.raises(fc.UsageError, match=message):
        ScenarioDataset(plain, [SimpleNamespace(**attributes | other)])


@pytest.mark.parametrize(("radius", "expands"), [(5, True), (30, False)])
def test_ego_route_radius_keeps_the_scenarios_whose_vector_map_has_a_lane_on_the_route(maps, tmp_path, radius, expands):
    common = {"limit_total_scenarios": 60, "expand_scenarios": expands}
    every = maps.build(["vector_map"], None, vector_map_radius=radius, **common)
    on_route = [np.any(sample["vector_map"]["on_route_status"][0][:, 0]) for sample in every]
    maps.out = tmp_path / "chosen"
    chosen = maps.build(["trajectory"], None, ego_route_radius=radius, **common)
    assert 10 < len(chosen) < len(every)
    assert chosen.tags["key"].to_pylist() == every.tags["key"].filter(on_route).to_pylist()


def test_a_build_that_begins_with_an_empty_route_goes_on_within_its_share_of_failures(maps, tmp_path):
    maps.logs = copy_of(min(maps.logs.iterdir()), tmp_path / "logs")
    sql(maps.logs, "UPDATE scene SET roadblock_ids = NULL WHERE name = 'scene-0003'")
    report = maps.run(["plantf"], None, map_names=[VEGAS], plantf_radius=9, flags={"max_failures": "60%"})
    assert report.complete and report.failures == report.samples == 280


def test_a_builders_feature_depends_on_the_maps_from_when_it_is_given_them(maps):
    maps.run(None, builders=[Scene()], map_root=None)
    assert maps.run(None, builders=[Scene()]).computed == 0
    maps.edit("UPDATE lanes_polygons SET speed_limit_mps = 99")
    with pytest.raises(fc.BuildError, match=VEGAS):
        maps.run(None, builders=[Scene()])
    assert maps.run(None, builders=[Scene()], flags={"rebuild": True}).computed == 2


def test_a_builders_feature_depends_on_layers_that_no_native_one_reads(maps, tmp_path):
    maps.run(["vector_map"], builders=[Scene()])
    maps.root = shutil.copytree(maps.root, tmp_path / "copy", copy_function=shutil.copyfile)
    assert maps.run(["vector_map"], builders=[Scene()]).computed == 0
    maps.edit("DELETE FROM walkways")
    with pytest.raises(fc.BuildError, match=f"scene.*{VEGAS}") as refusal:
        maps.run(["vector_map"], builders=[Scene()])
    assert "vector_map" not in str(refusal.value) and BOSTON not in str(refusal.value)


def test_training_refuses_plantfs_builder_with_other_object_types(plain):
    attributes = {"radius": 100, "max_agents": 32, "history_horizon": 2, "future_horizon": 8, "sample_interval": 0.1}
    builder = type("NuplanFeatureBuilder", (), attributes | {"width": 1.1485 * 2})()
    check_builders(plain, {"feature": builder})
    builder.interested_objects_types = ["EGO", "VEHICLE"]
    with pytest.raises(fc.UsageError, match="interested_objects_types"):
        check_builders(plain, {"feature": builder})
