"""What speeds up builders, on objects that are built like the devkit's. test_devkit.py tries it on its own."""

import copy
import enum
import gc
import pickle
import sys
import weakref
from dataclasses import dataclass

import pytest

from featcache.recipes.nuplan.builders import run_builder
from featcache.recipes.nuplan.tracked import StencilMaker
from tests.recipes.nuplan.nuplan_model import Feature

TrackedObjectType = enum.Enum("TrackedObjectType", ["VEHICLE"])


@dataclass(frozen=True)
class SceneObjectMetadata:
    token: str


@dataclass
class StateVector2D:
    x: float
    y: float


@dataclass
class StateSE2(StateVector2D):
    heading: float


@dataclass
class OrientedBox:
    center: StateSE2
    width: float


class Agent:
    def __init__(self):
        self.kind, self.metadata = TrackedObjectType.VEHICLE, SceneObjectMetadata("00ff")
        self.box, self.velocity = OrientedBox(StateSE2(1.0, 2.0, 3.0), 4.0), StateVector2D(5.0, 6.0)
        self.added_by_a_fork = {"seen": []}


@pytest.fixture
def stencil():
    return StencilMaker(sys.modules[__name__]).make(Agent())


def test_what_a_builder_writes_stays_in_its_own_copy(stencil):
    written = stencil.copy()
    written.box.center.x = written.box.width = written.velocity.y = -1.0
    written.added_by_a_fork["seen"].append(1)
    assert (written.box.center.x, written.velocity.y, written.added_by_a_fork) == (-1.0, -1.0, {"seen": [1]})
    fresh = stencil.copy()
    assert type(fresh) is Agent
    assert {name: getattr(fresh, name) for name in vars(Agent())} == vars(Agent())


@pytest.mark.parametrize("how", [copy.copy, copy.deepcopy, lambda agent: pickle.loads(pickle.dumps(agent))])
def test_a_copy_or_a_pickle_is_an_ordinary_object(stencil, how):
    agent = stencil.copy()
    again = how(agent)
    assert vars(again) == vars(Agent())
    assert (again.box is agent.box) == (how is copy.copy)


def test_a_builders_cycles_do_not_pile_up():
    alive, before = weakref.WeakSet(), gc.get_threshold()

    class Tangled:
        def get_targets(self, scenario):
            agent = Agent()
            agent.kin = [[agent] for _ in range(before[0])]
            alive.add(agent)
            return Feature(len(alive))

    assert max(run_builder(Tangled(), None)["data"] for _ in range(20)) <= 2
    assert gc.get_threshold() == before
