"""A function's samples are written in bursts, which nothing but the speed may show."""

import os

import numpy as np
import pytest

import featcache as fc


@pytest.mark.parametrize("width", [3, 20_000])
def test_a_generator_may_fill_the_same_objects_again(tmp_path, width):
    def refilled(_):
        row, inner, data = np.zeros(width, np.int16), [0], {}
        for n in range(400):
            row[:] = inner[0] = n
            data.update(row=row, n=n, more={"inner": inner} if n % 100 == 50 else None)
            yield fc.Skip("no") if n == 205 else {"row": row.astype(object)} if n == 207 else data
        row[:] = -1

    report = fc.build(refilled, tmp_path / "c", inputs=[0], workers=0, max_failures=1)
    assert (report.skipped, report.failures) == (1, 1)
    ds = fc.open(tmp_path / "c")
    found = [(ds.key(at), set(sample["row"].tolist()), sample["n"], sample["more"]) for at, sample in enumerate(ds)]
    numbers = [n for n in range(400) if n not in (205, 207)]
    assert found == [(f"0/{n}", {n}, n, {"inner": [n]} if n % 100 == 50 else None) for n in numbers]


def test_a_generator_that_raises_fails_its_input_alone(tmp_path):
    def counted(number):
        for n in range(100):
            if (number, n) == (1, 70):
                raise ValueError("bad")
            yield {"n": 100 * number + n}

    report = fc.build(counted, tmp_path / "c", inputs=range(3), workers=0, max_failures=1)
    assert report.failures == 1
    assert [sample["n"] for sample in fc.open(tmp_path / "c")] == [*range(100), *range(200, 300)]


def test_a_crash_in_flattening_a_returned_list_is_its_inputs_fault(tmp_path):
    class Deadly(dict):
        def items(self):
            os._exit(3)

    def listed(n):
        return [Deadly() if (n, place) == (1, 5) else {"n": n} for place in range(10)]

    report = fc.build(listed, tmp_path / "c", inputs=range(3), workers=1, max_failures=1)
    assert (report.failures, [sample["n"] for sample in fc.open(tmp_path / "c")]) == (1, [0] * 10 + [2] * 10)
