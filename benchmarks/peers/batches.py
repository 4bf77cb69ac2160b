"""The peers' collate function, which makes the same batch as featcache's loader, and the check of such a batch."""

from __future__ import annotations

import math
from collections.abc import Iterator
from functools import partial
from typing import Any, Callable

import numpy as np
import torch
from torch.utils.data import IterableDataset, get_worker_info

from benchmarks.peers.workloads import Sample, Workload

Empty = Callable[[tuple[int, ...], str], torch.Tensor]


class Repeated(IterableDataset):
    """A stream's epochs end to end, with no pause between them for the loader."""

    def __init__(self, stream: Any) -> None:
        self.stream = stream

    def __iter__(self) -> Iterator[Sample]:
        while True:
            yield from self.stream


def _empty(shape: tuple[int, ...], dtype: str, shared: bool) -> torch.Tensor:
    kind = getattr(torch, dtype)
    if not shared or not math.prod(shape):
        return torch.from_numpy(np.empty(shape, dtype))
    storage = torch.UntypedStorage._new_shared(math.prod(shape) * kind.itemsize)
    return torch.empty(0, dtype=kind).set_(storage).view(shape)


def _pad(values: list[np.ndarray], dtype: str, ragged: list[int], empty: Empty) -> tuple[torch.Tensor, torch.Tensor]:
    if ragged == [0]:
        lengths = list(map(len, values))
        longest = max(lengths)
        batch, mask = (
            empty((len(values), longest, *values[0].shape[1:]), dtype),
            empty((len(values), longest), "bool"),
        )
        np.less(np.arange(longest), np.array(lengths)[:, None], out=mask.numpy())
        for row, value, length in zip(batch.numpy(), values, lengths):
            row[:length] = value
            row[length:] = 0
        return batch, mask
    shape = list(map(max, zip(*(value.shape for value in values))))
    batch = empty((len(values), *shape), dtype)
    mask = empty((len(values), *(shape[axis] for axis in ragged)), "bool")
    batch.numpy()[...] = mask.numpy()[...] = 0
    for row, flags, value in zip(batch.numpy(), mask.numpy(), values):
        row[tuple(map(slice, value.shape))] = value
        flags[tuple(slice(value.shape[axis]) for axis in ragged)] = True
    return batch, mask


def collate(workload: Workload, samples: Any, shared: bool = True) -> dict[str, torch.Tensor]:
    """A batch from a list of samples, or from a columnar store's runs of rows. Every byte is copied once.

    In a worker, a `shared` batch starts in shared memory, as in torch's own collate, and is not copied again.
    """
    empty = partial(_empty, shared=shared and get_worker_info() is not None)
    batch = {}
    for name, (dtype, shape) in workload.fields.items():
        if isinstance(samples, dict):
            batch[name] = empty((sum(map(len, samples[name])), *shape), dtype)
            np.concatenate(samples[name], out=batch[name].numpy())
            continue
        values = [sample[name] for sample in samples]
        if None in shape:
            ragged = [axis for axis, length in enumerate(shape) if length is None]
            batch[name], batch[f"{name}_mask"] = _pad(values, dtype, ragged, empty)
        else:
            batch[name] = empty((len(values), *shape), dtype)
            if shape:
                np.concatenate(values, out=batch[name].numpy().reshape(len(values) * shape[0], *shape[1:]))
            else:
                batch[name].numpy()[:] = values
    return batch


def unpad(workload: Workload, batch: dict[str, torch.Tensor]) -> Iterator[Sample]:
    """The samples that a batch and its masks stand for. Raises if a mask is no box, or the padding is not zero."""
    for row in range(len(next(iter(batch.values())))):
        sample = {}
        for name, (_, shape) in workload.fields.items():
            padded = sample[name] = batch[name][row].numpy()
            if None in shape:
                mask = batch[f"{name}_mask"][row].numpy()
                lengths = [int(places.max(initial=-1)) + 1 for places in mask.nonzero()]
                ends = iter(lengths)
                sample[name] = padded[tuple(slice(next(ends) if length is None else None) for length in shape)]
                if mask.sum() != math.prod(lengths) or np.count_nonzero(padded) != np.count_nonzero(sample[name]):
                    raise AssertionError(f"{name} is padded or masked wrongly")
        yield sample
