"""A run's provenance: what its samples were computed by, and what it found when it compared that with other runs'."""

from __future__ import annotations

import enum
import re
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from typing import NamedTuple

from featcache.format import document, forms
from featcache.format.fingerprint import Fingerprint, Kind, Value
from featcache.format.layout import PROVENANCE, RUN
from featcache.format.plan import IDENTITY_FORM, Identity
from featcache.storage import Store

UNRECORDED = "unrecorded"  # in place of a fingerprint's digest: the samples' run left no provenance
_NAME = re.compile(rf"[0-9a-f]{{{RUN}}}-[0-9a-f]{{24}}\.provenance")


class Result(str, enum.Enum):
    EQUAL = "equal"
    UNKNOWN = "unknown"  # there was no probe, it failed, or some field is random
    DIFFERS = "differs"
    KEPT = "kept"  # by --keep
    ADOPTED = "adopted"  # unrecorded samples were taken to be this fingerprint's, with no probe yet


class Verdict(NamedTuple):
    """How one fingerprint's results compare with another's."""

    against: str
    result: Result
    names: list[str]  # that differ between the two
    samples: int = 0  # that were compared
    differing: list[str] = []  # noqa: RUF012
    random: list[str] = []  # noqa: RUF012


class ProducerRun(NamedTuple):
    """One producer in one run."""

    identity: Identity
    fingerprint: Fingerprint
    verdicts: list[Verdict]


@dataclass(frozen=True)
class Provenance:
    """It is written before the run's first receipt. A run that learns more writes a second."""

    run: str
    rank: int
    num_nodes: int
    plan: int  # its number
    rebuilds: bool  # whether it had --rebuild
    view: str  # a digest of all inputs' names and change tokens, as this node found them
    listing: str  # a digest of all that the job's `samples` and `select` reach
    outputs: list[str]  # the names of files that changed while it ran, and so are taken for the job's own writing
    producers: list[ProducerRun]
    started: float = field(compare=False, default=0.0)

    def write(self, store: Store) -> None:
        facts = {name: value for name, value in vars(self).items() if name != "producers"}
        facts["producers"] = [
            (asdict(identity), fingerprint.code, fingerprint.values, fingerprint.is_pinned, verdicts)
            for identity, fingerprint, verdicts in self.producers
        ]
        store.write(f"{PROVENANCE}/{self.run}-{document.digest(facts)}.provenance", document.dump(facts, {}))


_VALUES = forms.mapping((frozenset(kind.value for kind in Kind), str))
_VERDICT = (str, frozenset(result.value for result in Result), [str], forms.count, [str], [str])
_FACTS: forms.Form = {
    "run": str,
    "rank": forms.count,
    "num_nodes": forms.count,
    "plan": forms.count,
    "rebuilds": bool,
    "view": str,
    "listing": str,
    "outputs": [str],
    "producers": [(IDENTITY_FORM, forms.mapping(str), _VALUES, bool, [_VERDICT])],
    "started": float,
}


def list_provenance(store: Store) -> list[str]:
    return [f"{PROVENANCE}/{file.name}" for file in store.entries(PROVENANCE) if _NAME.fullmatch(file.name)]


def read_provenance(store: Store, path: str) -> Provenance:
    fix = f"Run `featcache verify {store.url} --repair`; no sample is lost, and the next build probes its samples."
    with document.parsing(store.where(path), fix):
        facts, _ = document.load(store.read(path), _FACTS, {})
        producers = [
            ProducerRun(
                Identity(**identity),
                Fingerprint(code, {name: Value(Kind(kind), text) for name, (kind, text) in values.items()}, is_pinned),
                [Verdict(against, Result(result), *rest) for against, result, *rest in verdicts],
            )
            for identity, code, values, is_pinned, verdicts in facts.pop("producers")
        ]
        return Provenance(**facts, producers=producers)


def read_all_provenance(store: Store, known: dict[str, Provenance] | None = None) -> list[Provenance]:
    """Oldest first. Read it after the receipts, so that it covers all of them. `known` keeps what is read, by path."""
    known = {} if known is None else known

    def read(path: str) -> None:
        with suppress(FileNotFoundError):  # `clean` removed it just now
            known[path] = read_provenance(store, path)

    with ThreadPoolExecutor(2 if store.is_local else 32) as threads:
        list(threads.map(read, [path for path in list_provenance(store) if path not in known]))
    return sorted(known.values(), key=lambda provenance: (provenance.plan, provenance.started, provenance.run))
