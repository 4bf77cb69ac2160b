"""Telling whoever makes a batch which one it will make next, so that those reads can begin early.

Only our own samplers are read ahead like this. Another's next batch may depend on what training does with this one.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from itertools import islice, tee, zip_longest


class Foreseeing(list[int]):
    """A batch's indices."""

    later: list[int]  # those of the next batch that goes to the same worker


def with_foresight(batches: Iterable[list[int]], workers: int) -> Iterator[list[int]]:
    """The same batches, for workers that take them by turns."""
    present, coming = tee(batches)
    for indices, later in zip_longest(present, islice(coming, workers, None)):
        if later is None:
            yield indices
        else:
            batch = Foreseeing(indices)
            batch.later = later
            yield batch
