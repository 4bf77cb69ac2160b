"""Functions of batches whose results depend on the other inputs of their batch."""

import random

import numpy as np
import pytest

import featcache as fc

LENGTHS = random.Random(0).choices(range(3, 200), k=600)


def tokens(lengths):
    return {"ids": [list(range(1, length + 1)) for length in lengths], "label": list(lengths)}


def padded(lengths):
    return {"ids": np.array([[*ids, *[0] * (max(lengths) - len(ids))] for ids in tokens(lengths)["ids"]])}


def padded_alike(lengths):
    return padded([*lengths, 256])["ids"][:-1]


@pytest.mark.parametrize(
    ("job", "lengths", "warning"),
    [
        (padded, LENGTHS, "seems to pad 'ids' to the longest of each batch"),
        (lambda lengths: tokens(sorted(lengths)), LENGTHS, "seems to sort each batch by the length of 'ids'"),
        (lambda lengths: tokens(sorted(lengths, key=lambda n: n % 7 - n)), LENGTHS, "seems to sort"),
        (lambda lengths: tokens([min(n, 80) for n in sorted(lengths, reverse=True)]), LENGTHS, "seems to sort"),
        (tokens, LENGTHS, ""),
        (tokens, sorted(LENGTHS), ""),
        (lambda lengths: {"ids": padded_alike(lengths)}, LENGTHS, ""),
    ],
)
def test_padding_and_sorting_within_a_batch_are_warned_of(tmp_path, capsys, job, lengths, warning):
    fc.build(job, tmp_path, inputs=fc.rows(lengths), batch_size=16, workers=0)
    said = capsys.readouterr().err
    assert said.count("Warning") == bool(warning) and warning in said
