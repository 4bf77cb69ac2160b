"""A plan: what the cache should hold."""

from __future__ import annotations

import re
from dataclasses import asdict, dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple, Optional

import numpy as np
from numpy.typing import NDArray

from featcache.errors import BuildError, CacheError
from featcache.format import document, forms
from featcache.format.chunks.chunk_file import Damage
from featcache.format.document import TEXTS, Texts
from featcache.format.layout import MANIFEST, PLANS, copy_in, unfinished_copy
from featcache.storage import Store
from featcache.units import show_some

if TYPE_CHECKING:
    import pyarrow as pa

_NAME = re.compile(r"(\d+)-([0-9a-f]{24})\.plan")
UNLISTED = -1  # in place of a listing's digest: the input failed while the selection was made
IDENTITY_FORM: forms.Form = {
    "name": forms.maybe(str),
    "code": str,
    "settings": forms.mapping(str),
    "defaults": [str],
    "id": str,
    "kept": bool,
}
_FACTS = forms.with_optional({"job": str, "producers": [IDENTITY_FORM]}, {"numbering": str, "parents": str})
_SELECTION = {"counts": forms.column("int64"), "positions": forms.column("uint32"), "listings": forms.column("int64")}
_COLUMNS = {"names": TEXTS, "sizes": forms.column("int64"), "selection": forms.maybe(_SELECTION)}


@dataclass(frozen=True)
class Identity:
    """What one producer's results depend on. A producer is a job's `compute`, or one of its named features."""

    name: Optional[str]  # the feature's; None for `compute`, which may return many
    code: str  # the version, or a word for having none
    settings: dict[str, str]
    defaults: list[str]  # the settings that are at their defaults
    id: str  # what receipts call its results
    kept: bool = False  # whether `--keep` took its results over from another identity

    @property
    def declared(self) -> str:
        """A digest of what the job declares. It is also the id, until a rebuild."""
        return document.digest(self.name, self.code, self.settings)

    @property
    def label(self) -> str:
        return "the job" if self.name is None else f"feature {self.name!r}"


class Selection(NamedTuple):
    """The samples that a job's `select` chose, and the listings it chose from."""

    counts: NDArray[np.int64]  # for each input, how many were chosen
    positions: NDArray[np.uint32]  # their places in their inputs, input after input
    listings: NDArray[np.int64]  # for each input, the digest of its listing

    @classmethod
    def checked(cls, columns: dict[str, NDArray[Any]], inputs: int) -> Selection:
        selection = cls(**columns)
        counts, positions, listings = selection
        if not len(counts) == len(listings) == inputs or counts.min(initial=0) < 0 or counts.sum() != len(positions):
            raise Damage("contradicts itself")
        return selection


@dataclass(frozen=True)
class Plan:
    job: str  # its name, for people
    producers: list[Identity]
    texts: Texts  # the inputs' names, in the cache's order
    sizes: NDArray[np.int64]
    selection: Optional[Selection]
    numbering: str = ""  # where the keys are row numbers, a digest of the source whose rows they count
    parents: str = ""  # where the inputs are other caches' samples, JSON: each one's features, by its manifest's digest

    def __len__(self) -> int:
        return len(self.sizes)

    @cached_property
    def names(self) -> pa.LargeStringArray:
        return document.arrow_texts(self.texts)

    def name(self, place: int) -> str:
        return str(self.names[int(place)].as_py())

    def show(self, places: NDArray[np.intp]) -> str:
        """The first few of these inputs' names, and how many more there are."""
        return show_some([self.name(place) for place in places[:5]], len(places))

    @property
    def _notes(self) -> dict[str, str]:
        return {name: text for name, text in (("numbering", self.numbering), ("parents", self.parents)) if text}

    @cached_property
    def digest(self) -> str:
        producers = [asdict(producer) for producer in self.producers]
        notes = self._notes | ({"numbering": on_any_node(self.numbering)} if self.numbering else {})
        optional = [*(self.selection or ()), *notes.items()]
        return document.digest(self.job, producers, *self.texts.values(), self.sizes, *optional)

    def write(self, store: Store, number: int) -> None:
        facts = {"job": self.job, "producers": [asdict(producer) for producer in self.producers]}
        facts |= self._notes
        columns = {"names": self.texts, "sizes": self.sizes, "selection": self.selection and self.selection._asdict()}
        store.write(f"{PLANS}/{number:06}-{self.digest}.plan", document.dump(facts, columns))


def on_any_node(numbering: str) -> str:
    """Without where the files lay, which may differ between the nodes of one build, and so is in no digest."""
    return numbering.partition("@")[0]


def read_plan(store: Store, name: str) -> Plan:
    path = f"{PLANS}/{name}"
    with document.parsing(store.where(path), "Delete it and run `featcache build` again; no sample is lost."):
        facts, columns = document.load(store.read(path), _FACTS, _COLUMNS)
        sizes = columns["sizes"]
        document.check_texts(columns["names"], len(sizes))
        selection = columns["selection"] and Selection.checked(columns["selection"], len(sizes))
        producers = [Identity(**row) for row in facts["producers"]]
        notes = facts.get("numbering", ""), facts.get("parents", "")
        plan = Plan(facts["job"], producers, columns["names"], sizes, selection, *notes)
        if plan.digest not in name:
            raise Damage("does not match the digest in its name")
        return plan


def highest_plans(store: Store) -> tuple[int, list[str]]:
    """The highest plan's number, 0 if there is none, and its file: several where builds that disagree raced."""
    found = [match for entry in store.entries(PLANS) if (match := _NAME.fullmatch(entry.name))]
    number = max((int(match[1]) for match in found), default=0)
    return number, [match[0] for match in found if int(match[1]) == number]


def newest_digests(store: Store) -> set[str]:
    """The digests of the plans with the highest number."""
    return {match[2] for match in map(_NAME.fullmatch, highest_plans(store)[1]) if match}


def current_plan(store: Store) -> Plan:
    number, names = highest_plans(store)
    if not names and copy_in(store):
        if not store.names("", MANIFEST):
            raise unfinished_copy(store)
        raise CacheError(
            f"{store.url} is a copy, so it has no job and needs no indexing. Run this command on the original cache."
        )
    if not names:
        raise CacheError(f"{store.url} has no plan yet. Run `featcache build` first.")
    if len(names) > 1:
        raise BuildError(
            f"{store.url} has {len(names)} different plans with the number {number}: its nodes were given different "
            "inputs, jobs or settings. Run `featcache build` again with the right ones; finished work is kept."
        )
    return read_plan(store, names[0])


def _selection_path(selection_digest: str) -> str:
    return f"{PLANS}/{selection_digest}.selection"


def save_selection(store: Store, selection_digest: str, selection: Selection) -> None:
    """Keep a selection for every node that has the same digest of the job, its settings and its inputs."""
    store.write(_selection_path(selection_digest), document.dump({}, selection._asdict()))


def saved_selection(store: Store, selection_digest: str, inputs: int) -> Selection | None:
    path = _selection_path(selection_digest)
    try:
        with document.parsing(store.where(path), "Run `featcache plan --save` again."):
            return Selection.checked(document.load(store.read(path), {}, _SELECTION)[1], inputs)
    except FileNotFoundError:
        return None
