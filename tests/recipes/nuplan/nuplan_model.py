"""Features, builders and a model that follow the devkit's protocol, and need neither it nor torch."""

import dataclasses
import os
import time
from pathlib import Path

import numpy as np


def number(token):
    return int(token[:4], 16)


def awkward(token):
    """One of everything that the serialize() of the devkit, planTF or PLUTO returns."""
    n = number(token)
    return {
        "coords": [np.full((n % 4, 2, 2), n, np.float32)],
        "lane_groupings": [[np.arange(size) for size in range(n % 3)]],
        "multi_scale_connections": [{1: np.zeros((0, 2), np.int64), 4: np.full((2, 2), n)}],
        "agent": {"shape": np.ones((2, 3), np.float16).T, "category": np.int8([n % 7]), "valid": np.array([True])},
        "angle": np.float64(n / 7),
        "any": np.bool_(n % 2),
        "dimension": 2,
        "tokens": [token, "ego"][: n % 3],
        **({"reference_line": None} if n % 2 else {}),
    }


@dataclasses.dataclass
class Feature:
    data: object
    is_valid: object = True
    as_tensors: bool = False

    def serialize(self):
        return {"data": self.data}

    @classmethod
    def deserialize(cls, serialized):
        return cls(serialized["data"])

    def to_feature_tensor(self):
        return dataclasses.replace(self, as_tensors=True)


class Builder:
    name = None

    def get_feature_unique_name(self):
        return self.name

    @classmethod
    def get_feature_type(cls):
        return Feature

    def note(self, scenario):
        """Leave a trace of each call where a test asks for one."""
        if folder := os.environ.get("NUPLAN_CALLS"):
            with open(Path(folder, f"{self.name}-{os.getpid()}"), "a") as file:
                print(scenario.token, file=file)


class Scene(Builder):
    name = "scene"

    def get_features_from_scenario(self, scenario):
        self.note(scenario)
        never_called = lambda: 1 / 0  # noqa: E731 (planTF's is_valid is such a method)
        return Feature([scenario.log_name, scenario.scenario_type, awkward(scenario.token)], never_called)


class Goal(Builder):
    name = "goal"

    def __init__(self, scale=1.0, invalid=()):
        self.scale, self.invalid = scale, invalid

    def get_targets(self, scenario):
        self.note(scenario)
        valid = np.bool_(scenario.scenario_type not in self.invalid)
        return Feature(np.array([number(scenario.token) * self.scale]), valid)


class Together(Builder):
    """Waits for a second process, and stays within twice its count, so that no share depends on who is quicker."""

    name = "together"

    def get_features_from_scenario(self, scenario):
        self.note(scenario)
        while self.is_ahead():
            time.sleep(0.01)
        return Feature(0)

    def is_ahead(self):
        counts = {path.name: len(path.read_text().split()) for path in Path(os.environ["NUPLAN_CALLS"]).iterdir()}
        return counts.pop(f"{self.name}-{os.getpid()}") > 2 * sum(counts.values())


class Model:
    def get_list_of_required_feature(self):
        return [Scene()]

    def get_list_of_computed_target(self):
        return [Goal()]

    def __call__(self, features):
        raise AssertionError("a model is not a function that returns builders")


builders = [Scene(), Goal()]
model = Model()


def make_builders():
    return builders
