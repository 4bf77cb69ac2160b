"""Samples of many shapes, to print and to draw."""

import numpy as np

import featcache as fc

ODD_KEY = "$\\odd$ \x1b[31m语"


def samples(_):
    tree = {
        "ramp": np.arange(100, dtype=np.int16).reshape(10, 10),
        "holes": np.array([np.nan, np.inf, *range(9)], np.float32),
        "nested": {"ids": list(range(50)), 7: None, "parts": [np.zeros(2), {"text": "a\nb"}]},
    }
    yield fc.Sample("tree", tree, {"note": "bell\a", "speed": 1.5})
    shapes = [(1,), (5000,), (0, 3), (3, 20, 20), (20, 20, 3), (5, 20, 20), (2, 3, 4, 5), (1, 1), (3000, 2)]
    odd = {f"${shape}": np.random.default_rng(0).random(shape) for shape in shapes}
    odd.update(nan=np.full((4, 4), np.nan), huge=np.array([-1e308, 1e308]), bits=np.eye(3, dtype=bool))
    yield fc.Sample(ODD_KEY, {**odd, "points": np.zeros((0, 4)), "boxes": np.zeros((0, 7)), "more": [1, 2], "u": [2.0]})
    yield fc.Sample("words", {"text": "x" * 1000})
    # The target stands at the origin, and a vehicle 20 m ahead of it and 15 m to its left.
    history = np.zeros((2, 50, 5), np.float32)
    history[1, :, :2] = 20, 15
    yield fc.Sample("tracks", {"history": history, "history_valid": np.ones((2, 50), bool)})
    fbank = np.zeros((200, 40), np.float32)
    fbank[:50, :10] = 9  # loud at first, in the lowest filters
    yield fc.Sample("speech", {"fbank": fbank})
