"""Which stored samples a probe computes again, and what they are."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple, Optional

import numpy as np

from featcache.builder.change.compare import Samples
from featcache.builder.stored import Stored, row_at
from featcache.format.document import digest, utf8
from featcache.format.tags import VARIES
from featcache.job.blocks import Tags
from featcache.ledger.ledger import Ledger
from featcache.ledger.spans import Ints, Spans

SKIPPED = "whether it is skipped"
KEYS = "which samples it gives"
TAGS = "its tags"
WHOLE = ""  # in place of a key: what is known of an input, or of a sample that may have no key
_OF_A_GENERATOR = 8  # samples that are compared


class Stock(NamedTuple):
    """What some receipts hold for one producer."""

    producer: int
    receipts: Sequence[int]


class Trial(NamedTuple):
    """One call of the job."""

    place: int
    position: Optional[int]  # None where the job lists and computes in one, so that a call is a whole input


class Expected(NamedTuple):
    key: Optional[str]  # of a trial that is one sample, unless it was skipped
    samples: Samples


def _spread(total: int, count: int) -> Ints:
    """Up to `count` places out of `total`, evenly spaced. An added or removed input shows at the ends."""
    return np.unique(np.linspace(total - 1, 0, min(count, total)).round().astype(np.int64))


def _with(chosen: Ints, wanted: Ints) -> Ints:
    """`wanted`, if there is one, takes the place of the second."""
    if len(chosen) < 3 or not len(wanted) or wanted[0] in chosen:
        return chosen
    return np.concatenate([chosen[:1], wanted, chosen[2:]])


def _spread_over(spans: Spans, count: int) -> Ints:
    return spans.points_at(_spread(spans.length, count))


class Holdings:
    """One stock's results."""

    def __init__(self, ledger: Ledger, stock: Stock, *, by_sample: bool) -> None:
        self._ledger = ledger
        self._producer = stock.producer
        self._by_sample = by_sample
        self._pieces = ledger.pieces[stock.producer]
        own = self._pieces.at(np.isin(self._pieces.receipts, stock.receipts))
        self._computed = own.spans & ledger.wanted
        skips = ledger.skips.at(np.isin(ledger.skips.receipt, stock.receipts))
        self._skipped = skips.at(skips.producer == stock.producer).points & ledger.wanted
        entries = ledger.entries.at(np.isin(ledger.entries.receipt, stock.receipts))
        self._inputs = np.unique(entries.place[(entries.listed > 0) | (entries.closed > 0)])

    def choose(self, count: int) -> list[Trial]:
        """Spread evenly, but for one of the largest input, where a limit on length shows."""
        if not self._by_sample:
            places = self._inputs[_spread(len(self._inputs), count)]
            return [Trial(place, None) for place in _with(places, self._largest(self._inputs)).tolist()]
        # A changed threshold may leave every stored sample as it is, and show only in a skipped one.
        skipped = _spread_over(self._skipped, count // 4 if len(self._computed.starts) else count)
        line = self._ledger.line
        largest = self._largest(line.searchsorted(self._computed.starts, "right") - 1)
        firsts = self._computed.starts[self._computed.starts.searchsorted(line[largest])]
        points = np.concatenate([_with(_spread_over(self._computed, count - len(skipped)), firsts), skipped])
        places = line.searchsorted(points, "right") - 1
        return list(map(Trial, places.tolist(), (points - line[places]).tolist()))

    def _largest(self, places: Ints) -> Ints:
        """The largest of these inputs, or nothing where all are alike. An item's size is the length of its name."""
        plan = self._ledger.plan
        sizes = (plan.sizes if plan.sizes.any() else plan.texts["lengths"])[places]
        return places[[sizes.argmax()]] if len(places) and sizes.max() > 1.5 * np.median(sizes) else places[:0]

    def expected(self, trial: Trial, stored: Stored, *, has_all_keys: bool, is_named_late: bool) -> Expected | None:
        """None if the trial is not of this stock's results. With `is_named_late`, a key and tags are results too."""
        start, end = self._ledger.line[trial.place : trial.place + 2]
        if trial.position is not None:
            point = np.array([start + trial.position])
            if self._skipped.holds(point)[0]:
                return Expected(None, {WHOLE: {SKIPPED: True}})
            row = row_at(self._pieces, point.item(0))
            if row is None or not self._computed.holds(point)[0]:
                return None
            key, tags = stored.key_and_tags(row)
            features = stored.features(self._producer, row)
            if is_named_late:
                return Expected(None, {WHOLE: {SKIPPED: False}, "sample": with_tags(features, tags | {"key": key})})
            return Expected(key, {WHOLE: {SKIPPED: False}, "sample": features})
        if trial.place not in self._inputs:
            return None
        samples: Samples = {}
        for at in _spread_over(self._computed & Spans.between(start, end), _OF_A_GENERATOR).tolist():
            row = row_at(self._pieces, at)
            assert row
            key, tags = stored.key_and_tags(row)
            samples[f"key {key}"] = with_tags(stored.features(self._producer, row), tags)
        if has_all_keys and self._ledger.done[trial.place]:
            samples[WHOLE] = keys_seen(list(stored.keys(self._pieces, trial.place)))
        return Expected(None, samples)


def as_stored(key: str) -> str:
    return utf8(key).decode()


def keys_seen(keys: Sequence[str]) -> dict[str, object]:
    return {KEYS: digest(sorted(map(as_stored, keys)))}


def with_tags(features: dict[str, object], tags: Tags) -> dict[str, object]:
    """A stored tag has the widest type of its shard, so a number counts by its value, and NaN as none."""
    spelled = {}
    for name, value in tags.items():
        if isinstance(value, str):
            with suppress(ValueError):
                value = float(value) if not value.lstrip("-").isdecimal() else int(value)
        if isinstance(value, bool) or (isinstance(value, float) and value.is_integer()):
            value = int(value)
        if value is not None and value == value and name != VARIES:
            spelled[name] = as_stored(str(value))
    return features | {TAGS: spelled} if spelled else features
