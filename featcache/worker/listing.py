"""Listing one input's samples, with the running digest by which a later run knows that it lists the same."""

from __future__ import annotations

import zlib
from collections.abc import Generator
from typing import Any, NamedTuple

from featcache.causes import Cause, cause_of
from featcache.format.tags import default_key
from featcache.job.api import Skip
from featcache.job.stages import Stages, Tags
from featcache.worker.protocol import LIST, Slot, Work


class ListedSample:
    __slots__ = ("data", "key", "listing", "position", "tags")

    def __init__(self, position: int, listing: int, key: str, tags: Tags, data: Any) -> None:
        self.position = position
        self.listing = listing  # the digest of the input's samples, up to this one
        self.key = key
        self.tags = tags
        self.data = data


class Relisted(Exception):
    """The listing is not the one that the checkpoint was taken from."""


class InputFailed(Exception):
    def __init__(self, cause: Cause) -> None:
        self.cause = cause


class Skipped(NamedTuple):
    """The data of the sample at which `samples` raised Skip."""

    reason: str


def public_tags(tags: Tags) -> Tags:
    for name in tags:
        if name[:1] == "_":
            return {name: value for name, value in tags.items() if name[:1] != "_"}
    return tags


def list_samples(stages: Stages, work: Work, value: object, slot: Slot) -> Generator[ListedSample, None, None]:
    """The digest covers the tags too where listing is cheap, since other features will share them."""
    known, expected, closed = work.checkpoint
    samples = stages.listing(work.name, value)
    is_cheap = stages.lists_cheaply
    position = 0
    digest = 0
    while True:
        slot.stage = LIST
        slot.position = position
        slot.step += 1
        try:
            key, tags, data = next(samples)
        except StopIteration:
            break
        except Skip as skip:
            key, tags, data = "", {}, Skipped(str(skip))
        except BaseException as error:
            raise InputFailed(cause_of(error)) from None
        if known and not is_cheap and key == default_key(work.name, "/0"):
            raise Relisted  # numbered keys match whatever the order, and all of it is computed again anyway
        text = f"{key}\0{public_tags(tags)!a}\0" if is_cheap and tags else key + "\0"
        digest = zlib.crc32(text.encode("utf-8", "surrogatepass"), digest)
        if (position + 1 == known and digest != expected) or (closed and position >= known):
            raise Relisted
        yield ListedSample(position, digest, key, tags, data)
        position += 1
    if position < known:
        raise Relisted
