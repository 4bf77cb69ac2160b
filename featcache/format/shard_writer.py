"""Writes one shard into a local folder, a sample or some columns at a time."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence
from typing import Optional

from featcache.format.chunks.chunk_file import ENTRY
from featcache.format.chunks.values import Flat, Structure
from featcache.format.encoding.array_writer import AROUND_A_CHUNK, ArrayWriter, Written
from featcache.format.encoding.columns import Columns
from featcache.format.shard import GROUP, SAFE_NAME

Features = dict[str, Flat]  # one producer's part of a sample
_Form = tuple[Structure, Optional[tuple[int, ...]]]  # a value's structure, and its first array's shape if it has one

TRIAL_SAMPLES, TRIAL_BYTES = 32, 4 << 20
PACK_ABOVE = 4  # features; each array costs a read, and from a cold disk or an object store that is what counts
_MOST_WAITING = 64  # samples, whose small chunks are written together
_TYPED_KINDS = ("array", "scalar", "bool", "int", "float")
_MAX_TYPED_RANK = 30  # numpy 1 and tensorstore stop at 32 axes, and the samples are one
_DEVICE = re.compile(r"con|prn|aux|nul|com\d|lpt\d")  # no folder has these names on Windows


def copied(features: Features) -> Features:
    return {name: (structure, [array.copy() for array in arrays]) for name, (structure, arrays) in features.items()}


def _form_of(flat: Flat) -> _Form:
    structure, arrays = flat
    return structure, arrays[0].shape if arrays else None


class LayoutHints:
    """What one producer's features have turned out to be like. It outlives a shard, so a misfit is met only once."""

    def __init__(self, producer: str, pack: bool | None) -> None:
        self.producer = producer
        self.pack = pack
        self.ragged: set[str] = set()
        self._first: dict[str, _Form] | None = None

    def learn(self, features: Features) -> None:
        forms = {name: _form_of(flat) for name, flat in features.items()}
        if self._first is None:
            self._first = forms
            self.pack = len(forms) > PACK_ABOVE if self.pack is None else self.pack
        if forms.keys() != self._first.keys() or not forms:
            self.pack = True
        for name, (structure, shape) in forms.items():
            typed = (
                structure[0] in _TYPED_KINDS and shape is not None and 0 not in shape and len(shape) <= _MAX_TYPED_RANK
            )
            if not typed or self._first.get(name) != (structure, shape):
                self.ragged.add(name)


class ShardWriter:
    """Holds the first samples back, decides the arrays and their codecs from them, and then streams to disk."""

    def __init__(self, folder: str, hints: Sequence[LayoutHints], codec: str) -> None:
        self.folder = folder
        self.size = 0  # bytes so far
        self._hints = hints
        self._codec = codec
        self._held: list[list[Features]] = []
        self._writers: list[tuple[int, ArrayWriter]] = []  # each with its producer's place
        self._plain: list[tuple[int, str, list[bytes]]] = []  # the plain writers' queues, which `add` fills directly
        self._plain_size = 0
        self._others: list[tuple[int, ArrayWriter]] = []
        self._unwritten = 0  # samples
        # What a sample must have, of the producers that are not packed: so many features, and these.
        self._counts: list[tuple[int, int]] = []
        self._wanted: list[tuple[int, str, Optional[Structure], tuple[int, ...]]] = []  # no structure if ragged

    def fits(self, sample: Sequence[Features]) -> bool:
        """Whether the arrays can take this sample. If not, it belongs in the next shard."""
        for place, count in self._counts:
            if len(sample[place]) != count:
                return False
        for place, name, structure, shape in self._wanted:
            flat = sample[place].get(name)
            if flat is None or (structure and (flat[0] != structure or flat[1][0].shape != shape)):
                return False
        return True

    def add(self, sample: Sequence[Features]) -> None:
        """Append a sample that fits: the features of each producer, in order."""
        if self._writers:
            size = self._plain_size
            for place, name, waiting in self._plain:
                waiting.append(sample[place][name][1][0].tobytes())
            for place, writer in self._others:
                size += writer.add(sample[place])
            self.size += size
            self._unwritten += 1
            if self._unwritten == _MOST_WAITING:
                self._unwritten = 0
                for _, writer in self._writers:
                    writer.write_waiting()
            return
        for hints, features in zip(self._hints, sample):
            hints.learn(features)
        self.size += sum(array.nbytes for part in sample for _, arrays in part.values() for array in arrays) + ENTRY
        if len(self._held) + 1 >= TRIAL_SAMPLES or self.size >= TRIAL_BYTES:
            self._held.append(list(sample))
            self._start()
        else:  # copied, because the job may fill the same buffers again
            self._held.append(list(map(copied, sample)))

    def takes(self, columns: Columns) -> bool:
        """Whether the arrays of a shard of one producer are decided, and all of these samples fit them."""
        if not self._writers or any(len(columns.features) != count for _, count in self._counts):
            return False
        for _, name, structure, shape in self._wanted:
            column = columns.features.get(name)
            if column is None:
                return False
            if structure and not column.structures.count(structure) == column.shapes.count(shape) == len(column.data):
                return False
        return True

    def add_columns(self, columns: Columns) -> None:
        """Append samples that it `takes`."""
        for _, writer in self._writers:
            self.size += writer.add_columns(columns)

    def _start(self) -> None:
        taken: set[str] = set()
        for place, hints in enumerate(self._hints):
            trials = [sample[place] for sample in self._held]
            features: list[Optional[str]] = [None] if hints.pack else list(trials[0])
            if not hints.pack:
                self._counts.append((place, len(features)))
            for feature in features:
                number = len(taken)
                name = _folder_name(feature, taken)
                is_typed = feature not in hints.ragged
                details = hints.producer, feature, self._codec, trials
                self._take_on(place, ArrayWriter(self.folder, name, number, *details, is_typed=is_typed))
        held, self._held = self._held, []
        self.size = 0
        for sample in held:
            self.add(sample)

    def _take_on(self, place: int, writer: ArrayWriter) -> None:
        self._writers.append((place, writer))
        if writer.feature is not None:
            structure, shape = writer.form or (None, ())
            self._wanted.append((place, writer.feature, structure, shape))
        if writer.feature is not None and writer.is_plain:
            self._plain.append((place, writer.feature, writer.waiting))
            self._plain_size += writer.array.chunk_limit + AROUND_A_CHUNK
        else:
            self._others.append((place, writer))

    def close(self) -> list[Written]:
        if not self._writers:
            self._start()
        with open(os.path.join(self.folder, "zarr.json"), "wb") as file:
            file.write(GROUP)
        return [writer.close() for _, writer in self._writers]


def _folder_name(feature: str | None, taken: set[str]) -> str:
    """A feature's name where that is a safe folder name on every system, and else a number. Names are data."""
    name = "packed" if feature is None else feature
    number = len(taken)
    while not SAFE_NAME.fullmatch(name) or name.lower() in taken or _DEVICE.fullmatch(name.lower()):
        name = f"_{number}"
        number += 1
    taken.add(name.lower())
    return name
