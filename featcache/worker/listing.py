"""Listing one input's samples, with the running digest by which a later run knows that it lists the same."""

from __future__ import annotations

import zlib
from collections.abc import Generator, Sequence
from typing import Any, NamedTuple

import numpy as np

from featcache.causes import Cause, cause_of
from featcache.format import document
from featcache.format.tags import pack_tags
from featcache.job.api import Skip
from featcache.job.stages import Stages, Tags
from featcache.worker.protocol import LIST, POSITION, STAGE, STEP, Work

Listed = tuple[int, int, str, Tags, Any]  # a sample's position, the digest up to it, its key, its tags and its data


class Relisted(Exception):
    """The listing is not the one that the checkpoint was taken from."""


class InputFailed(Exception):
    def __init__(self, cause: Cause) -> None:
        self.cause = cause


class Skipped(NamedTuple):
    """In place of the data of the sample at which `samples` raised Skip."""

    reason: str


def public_tags(tags: Tags) -> Tags:
    for name in tags:
        if name[:1] == "_":
            return {name: value for name, value in tags.items() if name[:1] != "_"}
    return tags


def listed(stages: Stages, work: Work, value: Any, slot: memoryview) -> Generator[Listed, None, None]:
    """The digest covers the tags too where listing is cheap, since other features will share them."""
    known, expected, closed = work.checkpoint
    samples, with_tags = stages.listing(work.name, value), stages.lists_cheaply
    position = digest = 0
    while True:
        slot[STAGE], slot[POSITION] = LIST, position
        slot[STEP] += 1
        try:
            key, tags, data = next(samples)
        except StopIteration:
            break
        except Skip as skip:
            key, tags, data = "", {}, Skipped(str(skip))
        except BaseException as error:
            raise InputFailed(cause_of(error)) from None
        if known and not with_tags and key == f"{work.name}/0":
            raise Relisted  # numbered keys match whatever the order, and all of it is computed again anyway
        text = f"{key}\0{public_tags(tags)!a}\0" if with_tags and tags else key + "\0"
        digest = zlib.crc32(text.encode("utf-8", "surrogatepass"), digest)
        if (position + 1 == known and digest != expected) or (closed and position >= known):
            raise Relisted
        yield position, digest, key, tags, data
        position += 1
    if position < known:
        raise Relisted


class Part(NamedTuple):
    """Some rows of the table that a job's `select` receives."""

    places: Any
    positions: Any
    keys: document.Texts
    types: dict[str, str]
    tags: dict[str, Any]

    @classmethod
    def of(cls, rows: Sequence[tuple[int, int, str, Tags]]) -> Part:
        places, positions, keys, tags = zip(*rows)
        return cls(
            np.array(places, np.int64), np.array(positions, np.uint32), document.pack_texts(keys), *pack_tags(tags)
        )
