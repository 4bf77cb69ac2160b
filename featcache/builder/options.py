"""A build's options, checked before any work."""

from __future__ import annotations

import math
import numbers
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Optional, Union

from featcache.errors import UsageError
from featcache.format.chunks.codec import CODECS
from featcache.ledger.report import FailureBudget
from featcache.units import parse_size


@dataclass(frozen=True)
class Options:
    """As `fc.build` takes them, and then what only the command line sets."""

    out: Union[str, os.PathLike[str], None]
    inputs: object = None
    root: Union[str, os.PathLike[str], None] = None
    workers: Optional[int] = None
    max_memory: Union[str, int, None] = None
    node_rank: Optional[int] = None
    num_nodes: Optional[int] = None
    timeout: Optional[float] = None
    max_failures: Union[str, int] = 0
    keep: bool = False
    rebuild: bool = False
    prune: bool = False
    shard_size: Union[str, int] = "256M"
    codec: str = "lz4"
    storage_options: Optional[Mapping[str, object]] = None
    redo: Sequence[str] = ()  # each LABEL or FEATURE=LABEL
    seed: Optional[int] = None
    elastic: bool = False
    limit: Optional[int] = None
    inputs_are_words: bool = False  # as typed after --inputs, and so never items
    owns_process: bool = False  # this process does nothing but the build
    needs_out: bool = True  # a dry run can do without
    seeded_states: Optional[Mapping[str, bytes]] = None  # the caller's, where this runs on an executor

    def __post_init__(self) -> None:
        if self.workers is not None and not (isinstance(self.workers, numbers.Integral) and self.workers >= 0):
            raise UsageError(
                f"--workers is {self.workers!r}. Give a whole number, or 0 to run the job in this process."
            )
        if self.timeout is not None and not (isinstance(self.timeout, numbers.Real) and 0 < self.timeout <= math.inf):
            raise UsageError(f"--timeout is {self.timeout!r}. Give a number of seconds above 0.")
        if self.keep and self.rebuild:
            raise UsageError("--keep lets old results stand and --rebuild computes them again. Pass one of the two.")
        if self.seed is not None and (isinstance(self.seed, bool) or not isinstance(self.seed, numbers.Integral)):
            raise UsageError(f"--seed is {self.seed!r}. Give a whole number.")
        is_count = isinstance(self.limit, numbers.Integral) and not isinstance(self.limit, bool)
        if self.limit is not None and not (is_count and self.limit >= 1):
            raise UsageError(f"--limit is {self.limit!r}. Give a number of samples, 1 or more, or leave it out.")
        if not isinstance(self.elastic, bool):
            raise UsageError(f"elastic is {self.elastic!r}. Give True or False.")
        for word in self.redo:
            if not (isinstance(word, str) and all(word.split("=", 1))):
                raise UsageError(f"--redo is {word!r}. Give a label, such as fix-1, or FEATURE=LABEL.")
        if self.codec not in CODECS:
            raise UsageError(f"--codec is {self.codec!r}. Give one of: {', '.join(CODECS)}.")
        if self.max_memory is not None:
            parse_size(self.max_memory, "--max-memory", 1 << 40)
        parse_size(self.shard_size, "--shard-size")
        FailureBudget.parse(self.max_failures)


def redo_words(redo: object) -> list[str]:
    """From `fc.build`'s argument: one word, several, or a dict from features to labels."""
    if isinstance(redo, Mapping):
        return [f"{feature}={label}" for feature, label in redo.items()]
    if isinstance(redo, bool):
        raise UsageError(
            f'redo is a label, such as "fix-1", and not {redo}. The cache records the label, so that other nodes and '
            "later runs do not compute the samples yet again."
        )
    return [] if redo is None else [str(word) for word in (redo if isinstance(redo, (list, tuple, set)) else [redo])]
