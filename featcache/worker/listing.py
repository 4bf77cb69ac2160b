"""Listing one input's samples, with the running digest by which a later run knows that it lists the same."""

from __future__ import annotations

from collections.abc import Generator
from typing import Any
from zlib import crc32

from featcache.causes import cause_of
from featcache.format.receipt import UNKNOWN
from featcache.format.tags import is_numbered
from featcache.job.api import Skip
from featcache.job.stages import Skipped, Tags
from featcache.worker.glimpse import Glimpses
from featcache.worker.mode import InputFailed, Surroundings
from featcache.worker.protocol import LIST, Checkpoint, Work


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
    """Only in its tags."""


def public_tags(tags: Tags) -> Tags:
    for name in tags:
        if name[:1] == "_":
            return {name: value for name, value in tags.items() if name[:1] != "_"}
    return tags


def list_samples(
    around: Surroundings, work: Work, value: object, glimpses: Glimpses | None = None
) -> Generator[ListedSample, None, None]:
    """Where listing is cheap, the digests cover more than the keys, since later runs will add to these samples."""
    stages, slot, randomness = around.stages, around.slot, around.randomness
    randomness.input = work.name
    known, is_closed, _, _ = work.checkpoint
    samples = stages.listing(work.name, value)
    is_cheap = stages.lists_cheaply
    position = listing = pairing = 0
    while True:
        slot.stage = LIST
        slot.position = position
        slot.step += 1
        if randomness.is_seeded:
            randomness.seed_globals()
        try:
            key, tags, data = next(samples)
        except StopIteration:
            break
        except Skip as skip:
            key, tags, data = "", {}, Skipped(str(skip))
        except BaseException as error:
            raise InputFailed(cause_of(error)) from None
        text = (key + "\0").encode("utf-8", "surrogatepass")
        listing = crc32(text, listing)
        if not is_cheap:
            if known and is_numbered(key, work.name, 0):
                raise Relisted  # numbered keys match whatever the order, and all of it is computed again anyway
            pairing = listing
        else:
            if tags:
                listing = crc32(f"{public_tags(tags)!a}\0".encode(), listing)
            if glimpses and "/" in key and is_numbered(key, work.name, position):
                text += glimpses.of(data, value)  # such a key says nothing of which sample it is
            pairing = crc32(text, pairing)
        if known:
            _check(work.checkpoint, position + 1, listing, pairing)
        elif is_closed:
            raise Relisted
        yield ListedSample(position, listing, pairing, key, tags, data)
        position += 1
    if position < known:
        raise Relisted


def _check(checkpoint: Checkpoint, listed: int, listing: int, pairing: int) -> None:
    if listed > checkpoint.listed and checkpoint.closed:
        raise Relisted
    if listed == checkpoint.listed:
        if checkpoint.pairing not in (pairing, UNKNOWN):
            raise Relisted
        if checkpoint.listing not in (listing, None):
            raise Relisted if checkpoint.pairing == UNKNOWN else Retagged
