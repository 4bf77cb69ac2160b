"""Other data in Argoverse 2's format, and settings that only look right."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import featcache as fc
from featcache.recipes.av2 import Av2
from tests.recipes.av2.av2_files import write_scenario


@pytest.mark.parametrize(
    ("column", "change", "message"),
    [
        ("velocity_y", lambda speed: speed / 2, "steps of 0.2 s"),
        ("velocity_y", lambda speed: speed * 3.6, "steps of 0.028 s"),
        ("heading", np.degrees, "not radians from the x axis"),
        ("heading", lambda angle: np.pi / 2 - angle, "not radians from the x axis"),
        ("position_x", lambda x: x - 1000, "map of another place or frame"),
    ],
)
def test_other_times_units_and_frames_are_refused(tmp_path, column, change, message):
    path = write_scenario(tmp_path, "a")
    table = pq.read_table(path)
    values = pa.array(change(table[column].to_numpy()))
    pq.write_table(table.set_column(table.column_names.index(column), column, values), path)
    with pytest.raises(fc.Error, match=f"scenario_a.parquet .*{message}"):
        list(Av2().samples(str(path)))


@pytest.mark.parametrize("setting", [{"targets": "Focal"}, {"agents": "seen"}, {"lane_points": 2.5}])
def test_an_instance_checks_its_settings(setting):
    with pytest.raises(fc.UsageError, match=next(iter(setting))):
        Av2(**setting)
