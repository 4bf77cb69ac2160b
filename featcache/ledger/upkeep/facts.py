"""What `featcache info --json` prints. Scripts read these names, so they stay."""

from __future__ import annotations

from typing import TypedDict


class LeafFacts(TypedDict):
    kind: str
    dtype: str
    min_shape: tuple[int, ...] | None
    max_shape: tuple[int, ...] | None


class FeatureFacts(TypedDict):
    bytes: int
    raw_bytes: int
    codecs: list[str]
    leaves: dict[str, LeafFacts]


class SourceFacts(TypedDict):
    """What one producer's samples were built from."""

    feature: str | None
    version: str | None
    code: list[str]
    values: dict[str, list[str]]
    libraries: dict[str, list[str]]
    changed_since: list[str]
    kept: bool
    unrecorded: bool
    conflicts: list[str]


class NodeFacts(TypedDict, total=False):
    """A node that has not started has only its rank and state."""

    rank: int
    num_nodes: int
    state: str
    host: str
    pid: int
    started: float
    updated: float
    computed: int
    skipped: int
    failed: int
    fraction: float
    workers: int
    memory: int


class FailureFacts(TypedDict):
    key: str | None
    input: str
    cause: str
    traceback: str


class CacheFacts(TypedDict):
    path: str
    samples: int
    shards: int
    bytes: int
    complete: bool
    indexed: bool
    partial: bool
    served: int
    inputs: int | None
    unfinished: int
    failures: int
    causes: list[tuple[str, int]]
    skipped: int
    skips: list[tuple[str, int]]
    copy: bool
    job: str | None
    settings: dict[str, str]
    built_from: list[SourceFacts]
    features: dict[str, FeatureFacts]
    nodes: list[NodeFacts]
