"""Listing one input's samples, with the running digest by which a later run knows that it lists the same."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any
from zlib import crc32

from featcache.causes import cause_of
from featcache.format.receipt import UNKNOWN
from featcache.format.tags import is_numbered
from featcache.job.api import Skip
from featcache.job.blocks import Skipped, Tags
from featcache.job.stages import Named
from featcache.worker.glimpse import Glimpses
from featcache.worker.mode import InputFailed, Surroundings
from featcache.worker.protocol import LIST, Checkpoint, Work

_NOTHING: Iterator[Any] = iter(())


class ListedSample:
    __slots__ = ("data", "key", "listing", "pairing", "position", "tags")

    def __init__(self, position: int, listing: int, pairing: int, key: str, tags: Tags, data: Any) -> None:
        self.position = position
        self.listing = listing  # the digest of the input's keys and tags, up to this sample's
        self.pairing = pairing  # and of what the samples are
        self.key = key
        self.tags = tags
        self.data = data


class Relisted(Exception):
    """The listing is not the one that the checkpoint was taken from."""


class Enough(Exception):
    """No more of this input is wanted."""


class Retagged(Relisted):
    """The listing differs from the checkpoint's only in its tags."""


def public_tags(tags: Tags) -> Tags:
    for name in tags:
        if name[:1] == "_":
            return {name: value for name, value in tags.items() if name[:1] != "_"}
    return tags


class Listing:
    """One call of the job's `samples`."""

    __slots__ = ("_around", "_glimpses", "_named", "_value", "_work", "are_made", "first", "size")

    def __init__(self, around: Surroundings, work: Work, value: object, glimpses: Glimpses | None = None) -> None:
        self.size = UNKNOWN  # from the first sample on, the length of what `samples` returned, if it has one
        self.are_made = False  # likewise, whether all exist already, as in a list
        self.first: int | None = None  # the `pairing` of the first sample
        self._around = around
        self._work = work
        self._value = value
        self._glimpses = glimpses
        self._named: Iterator[Named] = _NOTHING

    def note_size(self, size: int, are_made: bool = False, /) -> None:
        self.size = size
        self.are_made = are_made

    def note_row(self, key: str) -> None:
        """Its random numbers follow from its own key, and not from its place in a block."""
        slot, randomness = self._around.slot, self._around.randomness
        slot.step += 1
        randomness.input = key
        randomness.first_position = slot.position
        if randomness.is_seeded:
            randomness.seed_globals()

    def samples(self) -> Iterator[ListedSample]:
        """Where listing is cheap, the digests cover more than keys, since later runs will add to these samples."""
        stages, slot, randomness = self._around.stages, self._around.slot, self._around.randomness
        work, glimpses = self._work, self._glimpses
        randomness.input = work.name
        randomness.first_position = 0
        known, is_closed, _, _ = work.checkpoint
        named = self._named = stages.listing(work.name, self._value, self)
        is_cheap = stages.lists_cheaply
        position = listing = pairing = 0
        try:
            while True:
                slot.stage = LIST
                slot.position = position
                slot.step += 1
                if randomness.is_seeded:
                    randomness.seed_globals()
                try:
                    key, tags, data, is_default = next(named)
                except StopIteration:
                    break
                except Skip as skip:
                    key, tags, data, is_default = "", {}, Skipped(str(skip)), False
                except BaseException as error:
                    self._around.caught(error)
                    raise InputFailed(cause_of(error)) from None
                text = (key + "\0").encode("utf-8", "surrogatepass")
                listing = crc32(text, listing)
                if not is_cheap:
                    if known and is_numbered(key, work.name, 0):
                        raise Relisted  # numbered keys match in any order, and all of it is computed again anyway
                    pairing = listing
                else:
                    if tags:
                        listing = crc32(f"{public_tags(tags)!a}\0".encode(), listing)
                    if glimpses and (is_default or ("/" in key and is_numbered(key, work.name, position))):
                        text += glimpses.of(data, self._value)  # such a key says nothing of which sample it is
                    pairing = crc32(text, pairing)
                if not position:
                    self.first = pairing
                if known:
                    _check(work.checkpoint, position + 1, listing, pairing)
                elif is_closed:
                    raise Relisted
                yield ListedSample(position, listing, pairing, key, tags, data)
                position += 1
        finally:
            self._named = _NOTHING  # it refers to this object, and the job's generator must end now, not with a cycle
        if position < known:
            raise Relisted

    def count(self, listed: int) -> int:
        """Run on to the end, without digests, from the `listed` samples that `samples` has given."""
        slot, randomness = self._around.slot, self._around.randomness
        slot.stage = LIST
        while True:
            slot.position = listed
            slot.step += 1
            if randomness.is_seeded:
                randomness.seed_globals()
            try:
                next(self._named)
            except StopIteration:
                return listed
            except BaseException as error:
                self._around.caught(error)
                raise InputFailed(cause_of(error)) from None
            listed += 1


def _check(checkpoint: Checkpoint, listed: int, listing: int, pairing: int) -> None:
    if listed > checkpoint.listed and checkpoint.closed:
        raise Relisted
    if listed == checkpoint.listed:
        if checkpoint.pairing not in (pairing, UNKNOWN):
            raise Relisted
        if checkpoint.listing not in (listing, None):
            raise Relisted if checkpoint.pairing == UNKNOWN else Retagged
