"""`fc.cache`."""

from __future__ import annotations

import os
import re
import time
import warnings
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from featcache.builder.build import FLAGS_IN_PYTHON, build
from featcache.builder.by_rows.item_form import ItemMaker, UnknownClass
from featcache.builder.by_rows.items import DatasetMaker, Items
from featcache.builder.by_rows.opened import first_unwatched
from featcache.causes import users_code
from featcache.dataset import dataset as datasets
from featcache.dataset.chain import Restorer
from featcache.dataset.dataset import Dataset
from featcache.dataset.stored import numbering
from featcache.errors import BuildError, Error, UsageError
from featcache.format.plan import on_any_node
from featcache.format.provenance.row_order import RowOrder
from featcache.format.tags import FORM, READS, VARIES
from featcache.inputs.find import Inputs
from featcache.inputs.rows.api import GivenRows
from featcache.inputs.rows.datasets import DatasetRows, check_map_style
from featcache.inputs.rows.source import Finding
from featcache.job.api import Sample
from featcache.job.blocks import MapStyleDataset
from featcache.job.fingerprint.reach import BehindRows
from featcache.job.fingerprint.values import is_plain
from featcache.job.insides.dataset_files import DatasetFiles
from featcache.job.insides.datasets import insides_of, length_of
from featcache.job.insides.names import moved_since, row_names
from featcache.job.insides.order import changed_columns, order_of
from featcache.progress import reworded, say
from featcache.storage.secrets import public_url
from featcache.units import show_count, show_duration, show_some

_IN_OUR_WORDS = {
    re.escape(FLAGS_IN_PYTHON): "",
    r"^Elastic node\b.*": "",
    r"^cached_dataset: .*, 0 to do$": "",
    r"^cached_dataset: ([\d,]+) input(s?) \(blocks of the ([\d,]+) rows\),": r"Caching \3 items, in \1 block\2:",
    r"^cached_dataset: ([\d,]+) input(s?),": r"Caching \1 item\2:",
    r"(?m)^`featcache check`[^.]*\. ": "",
    r" ?`featcache check`[^.]*\.": "",
    r", or pass --max-failures \d+ to go on without them": "",
    r" If only these inputs are bad[^.]*\.": "",
    r"(pass|with) --redo LABEL": r"\1 rebuild=True",
    r"--(rebuild|keep)\b": r"\1=True",
    r"another --out": "another path",
    r"--out\b": "The path",
    r"holds a different job, built by other code:\s+the job: its code has": "was built before the dataset's code",
    r"holds a different job, and is stale:\s+the job:": "is stale:",
    r"\bthe job\b": "the dataset",
    r"a different job": "a different dataset",
}
_FAILED_ITEMS = re.compile(r"Stopped: the first [\d,]+ attempts|^[\d,]+ failures? \(")
_KEEP_THEM = "\nThe cache still holds all items from before the rebuild. To use those, pass keep=True."
_SEED_IT = (
    " If the dataset is a random split or shuffle, give that a seed, so that every rank and every run has the same: "
    "random_split(..., generator=torch.Generator().manual_seed(0)). Then pass rebuild=True once."
)


def cache(
    dataset: MapStyleDataset | Callable[[], MapStyleDataset],
    path: str | os.PathLike[str],
    *,
    version: object = None,
    rebuild: bool = False,
    keep: bool = False,
    transform: Callable[[Any], object] | None = None,
    workers: int | None = None,
    max_memory: str | int | None = None,
    storage_options: Mapping[str, object] | None = None,
) -> Dataset:
    """The same items as a map-style `dataset`, from a cache at `path`. What the cache lacks is computed first.

    A dataset that will not pickle is given as a function that makes it. Processes that call this together share the
    work. A `version` stands in for the dataset's code. Where the dataset has changed, `rebuild` computes it again and
    `keep` lets the stored items stand. `transform` is applied to each item as it is read, as for augmentation.
    """
    if not is_plain(version):
        raise UsageError(f"version is a {type(version).__name__}. Give a number or text.")
    if transform is not None and not callable(transform):
        raise UsageError(f"transform must be a function of one item; got {transform!r}.")
    started = time.monotonic()
    source = _CachedRows(dataset, path, is_pinned=version is not None, keep=keep, rebuild=rebuild)
    job: Any = partial(cached_dataset)
    job.version = version
    opener = partial(datasets.open, path, storage_options=storage_options)
    try:
        with reworded(_in_our_words):
            computed = build(
                job,
                path,
                inputs=GivenRows(source, None),
                workers=workers,
                max_memory=max_memory,
                keep=keep,
                rebuild=rebuild,
                prune=keep or rebuild,
                storage_options=storage_options,
                elastic=True,
            ).computed
    except (BuildError, UsageError) as error:
        message = source.advised(_in_our_words(str(error)))
        is_unfinished_rebuild = _FAILED_ITEMS.search(message) and _serves(opener, source.order)
        if not (is_unfinished_rebuild and keep):
            message += _KEEP_THEM if is_unfinished_rebuild else ""
            raise type(error)(message).with_traceback(None) from error.__cause__
        say(f"{message}\nkeep=True: using the items from before the rebuild, since it cannot be finished.")
        computed = 0
    stored = opener()
    if on_any_node(numbering(stored)) != on_any_node(source.order):
        raise BuildError(f"Another process has just built {source.place} from a dataset with other rows.{_SEED_IT}")
    took = show_duration(time.monotonic() - started)
    work = f"this process computed {computed:,} in {took}" if computed else "this process computed none"
    say(f"{source.place} holds {show_count(len(stored), 'item')}; {work}.")
    tags = stored[:1].tags.column_names
    if VARIES in tags:
        _warn_of_frozen_items()
    if READS in tags and numbering(stored) == source.order:  # else the items were read from other folders
        _warn_if_unwatched(stored, source.watched)
    return _with_forms(stored, opener, source, transform)


def _serves(opener: Callable[[], Dataset], order: str) -> bool:
    """Whether the cache was last indexed with a dataset of these rows."""
    try:
        return on_any_node(numbering(opener())) == on_any_node(order)
    except Error:
        return False


def cached_dataset(item: Sample) -> Sample:
    return item


def _in_our_words(message: str) -> str:
    """A build's message as it applies to `fc.cache`, whose caller has a dataset and keywords, not a job and flags."""
    for pattern, words in _IN_OUR_WORDS.items():
        message = re.sub(pattern, words, message)
    return message


class _CachedRows(DatasetRows):
    def __init__(self, given: Any, path: object, *, is_pinned: bool, keep: bool, rebuild: bool) -> None:
        is_maker = isinstance(given, type) or (callable(given) and not hasattr(given, "__getitem__"))
        self._maker = DatasetMaker(given) if is_maker else None
        original = given() if is_maker else given
        if hasattr(original, "iloc") or type(original).__module__.startswith(("pyarrow", "polars")):
            raise UsageError("fc.cache takes a dataset. For a table, use fc.build(f, path, inputs=fc.rows(table)).")
        if isinstance(original, (str, bytes, os.PathLike)):
            raise UsageError("fc.cache takes the dataset first, and then the path. To read a cache, use fc.open.")
        check_map_style(original, "fc.cache")
        super().__init__(original, None)
        self.place = public_url(str(path))
        self._is_pinned = is_pinned
        self.watched: list[list[str]] = []  # the dataset's files, as far as they were found
        self._keeps = keep
        self._rebuilds = rebuild
        with users_code("The dataset raised an error while featcache inspected it."):
            self.dataset = Items(self._maker or original, length_of(original))
            if self._maker:
                self._maker.order = self.order

    def inputs(self, finding: Finding) -> Inputs:
        if finding.earlier and not length_of(self.original):
            raise BuildError(
                "The dataset is empty: check that its files are where it looks for them. Without them, fc.open reads "
                f"the items in {self.place}, as dicts. Nothing was changed."
            )
        if on_any_node(finding.earlier_numbering) not in ("", on_any_node(self.order)) and not self._rebuilds:
            earlier = RowOrder.parse(finding.earlier_numbering)
            if earlier:
                self._refuse_moved_rows(earlier)
            if not self._keeps:
                self._refuse_other_rows(sum(finding.earlier.values()), earlier)
        return super().inputs(finding)

    def _refuse_moved_rows(self, earlier: RowOrder) -> None:
        """Items are stored by their numbers, so keeping them would give each of these rows another's item."""
        if move := moved_since(earlier, insides_of(self.original)):
            raise BuildError(
                f"The dataset has other rows than {self.place} was built from, or has them in another order: "
                f"{move.name!r} was row {move.before}, and is row {move.now}. Pass rebuild=True to compute the items "
                "again. They cannot be kept, since they are stored by their numbers; fc.open reads them as they are. "
                f"Nothing was changed.{_SEED_IT * (earlier.length == length_of(self.original))}"
            )

    def _refuse_other_rows(self, before: int, earlier: RowOrder | None) -> None:
        """Another fold or a few corrected labels would get past a probe, which sees only a few items."""
        now = length_of(self.original)
        choices = "Pass rebuild=True to compute them again, or keep=True if the stored ones are still right."
        if now < before:
            raise BuildError(
                f"{self.place} has {before:,} items, and the dataset only {now:,}. Pass rebuild=True to compute them "
                "again, or keep=True if only the last ones were removed."
            )
        insides = insides_of(self.original)
        can_tell = (insides.columns or insides.tables) and (now == before or not insides.parts)
        if not can_tell:
            return
        order = order_of(self.original, before)
        if earlier and order.agrees_with(earlier):
            return
        names = changed_columns(self.original, earlier) if earlier else []
        what = f"{show_some(names)} changed" if names else "a list or a table that it reads from differs"
        has_same_names = earlier and earlier.names and list(earlier.names) == row_names(insides)
        may_be_shuffled = not (has_same_names or (earlier and order.selectors and order.selectors == earlier.selectors))
        raise BuildError(
            f"The dataset has other rows than {self.place} was built from"
            f"{', or has them in another order' * may_be_shuffled}: {what}. {choices} Nothing was changed."
            f"{_SEED_IT * may_be_shuffled}"
        )

    def advised(self, message: str) -> str:
        if self._maker and message.startswith("Cannot send the dataset"):
            return (
                f"{message.partition('. Give')[0].replace('dataset', 'function', 1)}. Give one that holds only "
                "plain values, such as functools.partial(MyDataset, self.root), and not `self` or the dataset itself."
            )
        return message + _SEED_IT if re.search("Another node|different plans|node and another", message) else message

    def behind(self, out: str) -> BehindRows:
        values, files, _ = super().behind(out)
        maker = {"the function that makes the dataset": self._maker.function} if self._maker else {}

        def noted_files(paths: list[str]) -> DatasetFiles:
            found = files(paths)
            self.watched = [*found.groups, *([path] for path in map(os.path.expanduser, paths) if os.path.isfile(path))]
            return found

        return BehindRows({**values, **maker}, noted_files, self._is_pinned)


def _warn_of_frozen_items() -> None:
    warnings.warn(
        "The dataset gives a different item each time, or draws random numbers. The cache holds one draw of each "
        "item, so its augmentation is now frozen: every epoch sees the same. Take what is random out of the "
        "dataset, and give it to fc.cache as transform=.",
        stacklevel=3,
    )


def _warn_if_unwatched(stored: Dataset, watched: list[list[str]]) -> None:
    opened = stored.tag(READS).drop_null().to_pylist()
    if file := first_unwatched([own.split("\n") for own in opened], watched):
        warnings.warn(
            f"The dataset reads files such as {file}, but none of its attributes shows which. So fc.cache will not "
            "notice when they change. To have them checked, keep their paths or their folder in an attribute, as in "
            "self.files, self.image_folder or self.labels_path.",
            stacklevel=3,
        )


class _Restorer(Restorer):
    """A Dataset's transform. Where items have several forms, each sample brings the name of its own."""

    def __init__(self, makers: dict[str, ItemMaker], then: Callable[[Any], object] | None) -> None:
        self._makers = makers
        self._only = next(iter(makers.values())) if len(makers) == 1 else None
        self._then = then
        self.changes_values = then is not None

    def __call__(self, sample: Mapping[str, Any]) -> object:
        item = (self._only or self._makers[sample[FORM]])(sample)
        return self._then(item) if self._then else item


def _with_forms(
    stored: Dataset, opener: Callable[..., Dataset], source: _CachedRows, then: Callable[[Any], object] | None
) -> Dataset:
    forms = stored.tag(FORM).unique().to_pylist() if len(stored) else []
    try:
        makers = {form: ItemMaker(form) for form in forms}
    except UnknownClass:
        source.original[0]  # it may import what it needs only now
        makers = {form: ItemMaker(form) for form in forms}
    # A loader is quickest where there is no transform.
    if all(maker.is_idle for maker in makers.values()):
        return opener(transform=then) if then else stored
    if all(maker.only_makes_tensors for maker in makers.values()):
        return opener(transform=then, tensors=True)
    return opener(transform=_Restorer(makers, then), tags=[FORM] if len(makers) > 1 else None)
