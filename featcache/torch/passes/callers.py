"""Which libraries stand between the training loop and a sampler.

accelerate, Fabric, Lightning and transformers wrap or rebuild a loader and tell its sampler nothing, so a sampler reads
what it must know from the call stack. Nothing of theirs is imported or patched, and a loader that one of them has
wrapped stays right when it is used directly. Only Lightning's resume is helped along, in two
places. All that is assumed of their insides is in this module and in `watch`.
"""

from __future__ import annotations

import inspect
import json
import math
import sys
import warnings
import weakref
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from types import FrameType
from typing import Any, NamedTuple

from featcache.errors import UsageError

ACCELERATE = "accelerate.data_loader"
TORCHDATA = "torchdata.stateful_dataloader.stateful_dataloader"
_TORCH = "torch.utils.data.dataloader"
_FABRIC = ("lightning.fabric.wrappers", "lightning_fabric.wrappers")
_LIGHTNING = ("lightning.pytorch.loops.fit_loop", "pytorch_lightning.loops.fit_loop")
_BEFORE_EPOCH = ("setup_data", "on_advance_start")  # in Lightning's loop
_TRAINER = "transformers.trainer"


class _Call:
    """Is left among the variables of a call, and so lives exactly as long: a frame cannot be referred to weakly."""


class Wrapper(NamedTuple):
    """accelerate's or Fabric's loader. Each numbers its passes from 0, whatever was loaded or set beneath it."""

    loader: Any
    passes: int
    is_accelerate: bool
    call: weakref.ref[_Call]  # dead once the pass has ended or been dropped


def _frames(*modules: str) -> Iterator[FrameType]:
    """The calls under way in these modules, innermost first."""
    frame = inspect.currentframe() if any(module in sys.modules for module in modules) else None
    while frame:
        if frame.f_globals.get("__name__") in modules:
            yield frame
        frame = frame.f_back


def _selves(*modules: str) -> Iterator[Any]:
    return (frame.f_locals.get("self") for frame in _frames(*modules))


def is_a(value: object, *names: str) -> bool:
    """By `type`, since accelerate's loaders give another `__class__`."""
    return any(cls.__name__ in names for cls in type(value).__mro__)


def layers(outer: object, sampler: object) -> list[Any]:
    """What lies round the sampler, from a loader or batch sampler inwards. Empty if the sampler is not in there."""
    found: list[Any] = []
    while outer is not None and not any(outer is layer for layer in found):
        found.append(outer)
        if outer is sampler:
            return found
        inner = getattr(outer, "batch_sampler", None)
        outer = getattr(outer, "sampler", None) if inner is None else inner
    return []


def dealt_among() -> int | None:
    """Among how many processes accelerate deals out what the sampler gives, if among several."""
    for caller in _selves(ACCELERATE):
        if is_a(caller, "BatchSamplerShard", "IterableDatasetShard"):
            processes: int = caller.num_processes
        elif is_a(caller, "DataLoaderDispatcher"):
            processes = sys.modules[ACCELERATE].PartialState().num_processes
        else:
            continue
        return processes if processes > 1 else None
    return None


def wrapper(sampler: object) -> Wrapper | None:
    """The wrapper that is beginning a pass over the sampler."""
    for frame in _frames(ACCELERATE, *_FABRIC):
        caller = frame.f_locals.get("self")
        # With use_stateful_dataloader and workers, accelerate begins the first pass as it makes its loader.
        if frame.f_code.co_name in ("__iter__", "__init__") and layers(caller, sampler):
            call = weakref.ref(frame.f_locals.setdefault("_featcache_call", _Call()))
            if is_a(caller, "DataLoaderShard", "DataLoaderDispatcher"):
                return Wrapper(caller, getattr(caller, "iteration", 0), True, call)
            if is_a(caller, "_FabricDataLoader"):
                return Wrapper(caller, getattr(caller, "_num_iter_calls", 1) - 1, False, call)
    return None


def iterator(sampler: object) -> Any:
    """The iterator of the DataLoader that is drawing from the sampler, or None."""
    for caller in _selves(_TORCH, TORCHDATA):
        if hasattr(caller, "_num_yielded") and layers(getattr(caller, "_index_sampler", None), sampler):
            return caller
    return None


def trainer_epoch(sampler: object) -> int | None:
    """The epoch of transformers' Trainer, whose set_epoch does not reach through the layers of a resumed loader."""
    for frame in _frames(_TRAINER):
        names = frame.f_locals
        if isinstance(names.get("epoch"), int) and layers(names.get("train_dataloader"), sampler):
            return int(names["epoch"])
    return None


def check_trainers_resume(sampler: object) -> None:
    """Trainer works out where to go on from its count of steps. Its checkpoint also says where it really was.

    This is for when it asks for the length, since a Trainer that takes itself to be done begins no pass.
    """
    for frame in _frames(_TRAINER):
        names = frame.f_locals
        batches, checkpoint = names.get("train_dataloader"), names.get("resume_from_checkpoint")
        if isinstance(checkpoint, str) and layers(batches, sampler) and "_featcache_checked" not in names:
            names["_featcache_checked"] = True
            with suppress(OSError, ValueError, KeyError, TypeError):
                saved = json.loads(Path(checkpoint, "trainer_state.json").read_text())
                steps = len(names["train_dataloader"]) / names["self"].args.gradient_accumulation_steps
                _compare_places(saved["global_step"], saved["epoch"], steps)
            return


def _compare_places(step: int, epochs: float, steps_of_an_epoch: float) -> None:
    # Older releases of transformers round down.
    if all(abs(step - epochs * rounded(steps_of_an_epoch)) >= 1 for rounded in (math.ceil, math.floor)):
        resumed = step / max(1, math.ceil(steps_of_an_epoch))
        warnings.warn(
            f"The checkpoint was saved after {epochs:.2f} epochs, but Trainer goes on as if after {resumed:.2f}, "
            f"so it {'leaves out' if resumed > epochs else 'repeats'} the samples in between. It counts steps, "
            "and a step now has another number of samples. Keep the product of the number of processes, "
            "per_device_train_batch_size and gradient_accumulation_steps as it was.",
            stacklevel=1,
        )


def lightning_epoch() -> int | None:
    """The epoch that Lightning is about to set. It starts the workers first, and they draw at once."""
    for frame in _frames(*_LIGHTNING):
        if frame.f_code.co_name == "setup_data":
            return int(frame.f_locals["self"].epoch_progress.current.processed)
    return None


def load_missed_state() -> None:
    """Lightning loads its loaders' states as it sets them up, so none if that was before it read the checkpoint.

    `estimated_stepping_batches` does that. This takes the two steps that it missed, as it sets the first epoch.
    """
    for frame in _frames(*_LIGHTNING):
        loop: Any = frame.f_locals.get("self")
        is_missed = getattr(loop, "_combined_loader_states_to_load", None) and loop.restarting
        if frame.f_code.co_name == "on_advance_start" and is_missed:
            loop._load_combined_loader_states()
            iter(loop._data_fetcher)


def count_as_done(sampler: object, batches: int) -> None:
    """Tell a Lightning that is resuming how many batches of the epoch lie behind it.

    It ends an epoch, and validates, when its own count reaches the loader's length. With another world size or batch
    size, the saved count would end the epoch too early, or never reach that length.
    """
    for frame in _frames(*_LIGHTNING):
        loop: Any = frame.f_locals.get("self")
        loaders = list(getattr(getattr(loop, "_combined_loader", None), "flattened", []))
        if frame.f_code.co_name in _BEFORE_EPOCH and len(loaders) == 1 and layers(loaders[0], sampler):
            counts = loop.epoch_loop.batch_progress.current
            shift = batches - counts.processed if counts.processed else 0
            for name in ("ready", "started", "processed", "completed"):
                setattr(counts, name, getattr(counts, name) + shift)


def check_evaluation(sampler: object, is_even: bool) -> None:
    """For a sampler that gives one rank's share. transformers gathers each batch as if accelerate had dealt it."""
    for frame in _frames(_TRAINER):
        if frame.f_code.co_name == "evaluation_loop" and layers(frame.f_locals.get("dataloader"), sampler):
            fix = "In get_eval_dataloader and get_test_dataloader, return self.accelerator.prepare(loader(...))."
            if not is_even:
                raise UsageError(f"Trainer cannot evaluate on a loader whose ranks have unequal shares. {fix}")
            warnings.warn(
                f"Trainer may reorder or drop this loader's predictions as it gathers them. {fix}", stacklevel=1
            )
