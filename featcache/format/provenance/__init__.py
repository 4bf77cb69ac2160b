"""A run's provenance: what its samples were computed by, and what it found when it compared that with other runs'."""

from __future__ import annotations

import enum
import re
from dataclasses import asdict, dataclass, field
from typing import NamedTuple

from featcache.format import document, forms
from featcache.format.fingerprint import Fingerprint, Kind, Value
from featcache.format.layout import PROVENANCE
from featcache.format.plan import IDENTITY_FORM, Identity
from featcache.storage import Store
from featcache.units import show_command

UNRECORDED = "unrecorded"  # in place of a fingerprint's digest: the samples' run left no provenance
_OF_ONE_RUN = ("run", "rank", "started")
# The values in which the nodes of one build commonly differ.
_INCIDENTAL = (Kind.SCALAR, Kind.PLACE, Kind.FOLDER, Kind.CLOCK, Kind.DEVICE)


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

    @property
    def is_routine(self) -> bool:
        return self.result in (Result.EQUAL, Result.UNKNOWN) and self.against != UNRECORDED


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
    sharing: str = ""  # a digest of what its share follows from, its rank aside
    # The rest is from its file's name.
    variant: str = field(compare=False, default="")  # the same for runs that differ only in id, rank and start
    kin: str = field(compare=False, default="")  # and for those that differ in incidental values and routine verdicts
    is_read: bool = field(compare=False, default=True)  # else those values are another run's, and verdicts are lacking

    def write(self, store: Store) -> None:
        facts = {name: getattr(self, name) for name in _FACTS | _OPTIONAL_FACTS}
        facts["producers"] = [
            (asdict(identity), fingerprint.code, fingerprint.values, fingerprint.is_pinned, verdicts)
            for identity, fingerprint, verdicts in self.producers
        ]
        common = {name: value for name, value in facts.items() if name not in _OF_ONE_RUN}
        kin = document.digest(common | {"producers": list(map(_essentials, self.producers))})
        name = f"{self.run}-{self.rank}-{round(self.started * 1e6)}-{kin}-{document.digest(common)}"
        store.write(f"{PROVENANCE}/{name}.provenance", document.dump(facts, {}))


def _essentials(producer: ProducerRun) -> object:
    identity, fingerprint, verdicts = producer
    values = {name: value for name, value in fingerprint.values.items() if value.kind not in _INCIDENTAL}
    notable = sorted({(verdict.result, verdict.against) for verdict in verdicts if not verdict.is_routine})
    return asdict(identity), fingerprint.code, values, fingerprint.is_pinned, notable


_VALUES = forms.mapping((frozenset(kind.value for kind in Kind), str))
_VERDICT = (str, frozenset(result.value for result in Result), [str], forms.count, [str], [str])
_FACTS: dict[str, forms.Form] = {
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
_OPTIONAL_FACTS: dict[str, forms.Form] = {"sharing": str}


def read_provenance(store: Store, path: str) -> Provenance:
    command = show_command("verify", store.url, "--repair")
    fix = f"Run `{command}`. No sample is lost; the next build recomputes a few as a check."
    with document.parsing(store.where(path), fix):
        facts, _ = document.load(store.read(path), forms.with_optional(_FACTS, _OPTIONAL_FACTS), {})
        producers = [
            ProducerRun(
                Identity(**identity),
                Fingerprint(code, {name: Value(Kind(kind), text) for name, (kind, text) in values.items()}, is_pinned),
                [Verdict(against, Result(result), *rest) for against, result, *rest in verdicts],
            )
            for identity, code, values, is_pinned, verdicts in facts.pop("producers")
        ]
        return Provenance(**facts, producers=producers)


def show_field(field: str) -> str:
    """A verdict's field for a message, without the NUL that separates its feature from the path within it.

    The values of a tuple are stored under their places, and a bare number would not be taken for a name.
    """
    return re.sub(r"^\d+(?=\0|'s |$)", r"item[\g<0>]", field).replace("\0", "")
