"""Prefetching for a pass: it begins once training has had several batches, and ends with the pass."""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Iterable, Iterator, Sequence, Sized
from typing import TYPE_CHECKING, Any, Callable

from featcache.dataset.dataset import Dataset
from featcache.dataset.remote import needs
from featcache.errors import UsageError
from featcache.torch.passes import callers, ranks, watch
from featcache.torch.passes.cursor import Item, Place

if TYPE_CHECKING:
    from torch.utils.data import DataLoader

    from featcache.dataset.remote.prefetch import AllAtOnce, ByWindow
    from featcache.torch.epoch import EpochSampler

FIRST_BATCHES = 4  # that training has had when prefetching begins. Fewer are only a look.


class _Prefetching:
    """Is told of each batch as it is drawn, which is `lead` batches before training has it."""

    def __init__(self, dataset: Dataset, lead: int) -> None:
        self.dataset = dataset
        self.lead = lead
        self.drawn = 0  # items
        self.unread = 0  # the first batches, which accelerate draws only to pass over them
        self.has_begun = False
        self.all_at_once: list[AllAtOnce] = []
        self.by_window: list[ByWindow] = []

    def follow(self, batches: Iterable[list[Item]], handed_out: Callable[[int], int]) -> Iterator[list[Item]]:
        """`handed_out` gives the batches that training has had, from those that were drawn."""
        first_batches = 0 if any(source.prefetch for source in self.dataset._chain.sources) else FIRST_BATCHES
        try:
            for number, batch in enumerate(batches):
                if not self.has_begun and number >= self.unread and max(0, handed_out(number)) >= first_batches:
                    self.has_begun = True
                    self._begin(number, len(batch))
                self._draw(batch)
                for each in self._folders():
                    each.fetcher.poll()
                yield batch
        finally:
            self.close()

    def close(self) -> None:
        for each in self._folders():
            each.fetcher.close()

    def _folders(self) -> list[AllAtOnce | ByWindow]:
        return [*self.all_at_once, *self.by_window]

    def _begin(self, number: int, batch_size: int) -> None:
        raise NotImplementedError

    def _draw(self, batch: list[Any]) -> None:
        raise NotImplementedError


class _ForOurSampler(_Prefetching):
    """Our samplers can say what they will draw."""

    def __init__(self, dataset: Dataset, lead: int, sampler: EpochSampler[Item], start: Place) -> None:
        super().__init__(dataset, lead)
        self.sampler = sampler
        self.start = start
        self.machine = ranks.neighbours(*sampler._rank_and_size(), callers.dealt_among())
        self.skipped = 0  # the items of the unread batches

    def _begin(self, number: int, batch_size: int) -> None:
        from featcache.dataset.remote import prefetch

        self.skipped = self.unread * batch_size
        start = self.start._replace(position=self.start.position + self.skipped * self.machine.size)
        if glimpse := self.sampler._glimpse(start, self.machine):
            turn = self.drawn + batch_size - self.skipped
            self.by_window = prefetch.by_window(needs.visits(self.dataset, glimpse), turn)
            return
        wanted = needs.of_pass(self.dataset, self.sampler._chances(start, self.machine))
        self.all_at_once = prefetch.all_at_once(wanted)
        for each in self.all_at_once:
            each.order(wanted)

    def _draw(self, batch: Sequence[object]) -> None:
        turn = self.drawn - self.skipped
        for each in self.by_window:
            each.advance(turn - (self.lead + 1) * len(batch), turn + len(batch))
        self.drawn += len(batch)


class _ForAnotherSampler(_Prefetching):
    """Of a user's sampler only the length is known. It is taken to draw evenly from the shards that it has touched."""

    def __init__(self, dataset: Dataset, lead: int, batches: Iterable[list[int]]) -> None:
        super().__init__(dataset, lead)
        self.batches = batches

    def _begin(self, number: int, batch_size: int) -> None:
        from featcache.dataset.remote import prefetch

        try:
            samples = len(self.batches) * (self.drawn + batch_size) / (number + 1)  # type: ignore[arg-type]
        except (TypeError, NotImplementedError):
            samples = self.drawn + batch_size
        chance = min(1, samples * ranks.processes_here(ranks.launched_as()[1]) / max(1, len(self.dataset)))
        self.all_at_once = prefetch.all_at_once(needs.of_pass(self.dataset, [(range(len(self.dataset)), chance)]))

    def _draw(self, batch: list[int]) -> None:
        self.drawn += len(batch)
        if any(each.unordered for each in self.all_at_once):
            try:
                touched = needs.of_batch(self.dataset, batch)
            except (LookupError, UsageError):  # reading the batch will say so
                return
            for each in self.all_at_once:
                each.order(touched)


class _Followed:
    """A loader's batches of indices, which are prefetched for as they are drawn."""

    def __init__(self, batches: Iterable[list[int]], prefetching: _Prefetching) -> None:
        self.batches = batches
        self.prefetching = prefetching

    def __iter__(self) -> Iterator[list[int]]:
        lead = self.prefetching.lead
        return self.prefetching.follow(self.batches, lambda drawn: drawn - lead)

    def __len__(self) -> int:
        return len(self.batches)  # type: ignore[arg-type]


def _may_prefetch(dataset: Sized) -> bool:
    """Not through a wrapper, whose indices may be other ones."""
    return isinstance(dataset, Dataset) and any(map(needs.may_prefetch, dataset._chain.sources))


def for_loader(loader: DataLoader[object], batches: Iterable[list[int]], start: Place | None) -> Iterable[list[int]]:
    """The same batches. With a `start` they are those of our sampler, from that place on."""
    dataset: Any = loader.dataset
    if not _may_prefetch(dataset):
        return batches
    lead = loader.num_workers * (loader.prefetch_factor or 0)
    if start is None:
        return _Followed(batches, _ForAnotherSampler(dataset, lead, batches))
    return _Followed(batches, _ForOurSampler(dataset, lead, loader.sampler, start))  # type: ignore[arg-type]


def end_with(owner: object, batches: object) -> None:
    """Stop prefetching for these batches when `owner` is collected."""
    if isinstance(batches, _Followed):
        weakref.finalize(owner, batches.prefetching.close)


def for_stock_loader(sampler: EpochSampler[Item], start: Place, items: Iterator[Item]) -> Iterator[Item]:
    """The same items, for another library's DataLoader that is drawing them."""
    iterator = callers.iterator(sampler)
    batching = watch.batching_of(iterator, sampler)
    if batching is None or not _may_prefetch(iterator._dataset):
        return items
    lead = iterator._num_workers * (getattr(iterator, "_prefetch_factor", None) or 0)
    prefetching = _ForOurSampler(iterator._dataset, lead, sampler, start)
    weakref.finalize(iterator, prefetching.close)
    counts, before = vars(iterator), iterator._num_yielded
    prefetching.unread = batching.skipped - before
    batches = iter(lambda: list(itertools.islice(items, batching.items)), [])
    return itertools.chain.from_iterable(prefetching.follow(batches, lambda _: counts["_num_yielded"] - before))
