"""The facts of a cache, for `info`: from its receipts or, on a server that lists nothing, from its manifest."""

from __future__ import annotations

import contextlib
from collections import Counter, defaultdict
from collections.abc import Iterator

from featcache.causes import Failure, grouped, label, show_groups, show_trace
from featcache.errors import CacheError, UsageError
from featcache.format import layout, manifest, schema
from featcache.format.fingerprint import ROOT, Kind
from featcache.format.manifest import Footer
from featcache.format.provenance import UNRECORDED, Result
from featcache.format.provenance.reader import read_all_provenance
from featcache.format.shard import Array
from featcache.ledger.heartbeat import Run, read_runs
from featcache.ledger.history import history_of
from featcache.ledger.ledger import Counts, Ledger
from featcache.ledger.merge.footer import footer_of
from featcache.ledger.served import hex_ids
from featcache.ledger.spans import Ints, groups_of
from featcache.ledger.upkeep.facts import CacheFacts, FailureFacts, FeatureFacts, LeafFacts, NodeFacts, SourceFacts
from featcache.storage import Store
from featcache.storage.secrets import is_shown
from featcache.units import show_text

_BETWEEN_BUILDS = 3600  # seconds


def _node_facts(run: Run) -> NodeFacts:
    return NodeFacts(
        rank=run.rank,
        num_nodes=run.num_nodes,
        state="lost" if run.state == "running" and not run.is_live else run.state,
        host=run.host_name,
        pid=run.pid,
        started=run.started,
        updated=run.updated,
        computed=run.computed,
        skipped=run.skipped,
        failed=run.failed,
        fraction=run.fraction,
        workers=run.workers,
        memory=run.memory,
    )


class Overview:
    def __init__(self, store: Store) -> None:
        layout.require_cache(store)
        self._store = store
        self.served: Footer | None = None
        self._ledger: Ledger | None = None
        self._runs: list[Run] = []
        with contextlib.suppress(FileNotFoundError):
            self.served = manifest.read_footer(store, layout.MANIFEST)[0]
        try:
            self._runs = read_runs(store)
            self._ledger = Ledger.read(store)
        except (UsageError, CacheError):
            if self.served is None:
                raise

    def facts(self) -> CacheFacts:
        ledger, footer = self._ledger, self.served
        if ledger:
            counts, footer = ledger.counts(), footer_of(self._store, ledger, 0)
        else:
            assert footer
            counts = Counts(0, footer.unfinished, footer.rows, 0, 0, 0)
        indexed = self.served is not None and self.served.digest == footer.digest and not counts.unfinished
        producers = ledger.plan.producers if ledger else []
        return {
            "path": self._store.url,
            "samples": counts.samples,
            "shards": len(footer.shard_ids),
            "bytes": int(footer.shard_table[:, 2:].sum()),
            "complete": indexed or not (counts.unfinished or counts.failures),  # indexing accepted any failures
            "indexed": indexed,
            "partial": bool(self.served and self.served.unfinished),
            "served": self.served.rows if self.served else 0,
            "inputs": counts.inputs if ledger else None,
            "unfinished": counts.unfinished,
            "failures": counts.failures,
            "causes": [(group.cause.line, group.count) for group in grouped(self.failures())],
            "skipped": counts.skipped,
            "skips": self._skips(),
            "copy": not ledger and layout.copy_in(self._store) is not None,
            "job": ledger.plan.job if ledger else None,
            "settings": {
                name: value
                for producer in producers
                for name, value in producer.settings.items()
                if is_shown(name, value)
            },
            "built_from": self._built_from(),
            "features": self._features(footer),
            "nodes": self._nodes(),
        }

    def _built_from(self) -> list[SourceFacts]:
        """For each producer, what the runs that made its samples could reach. Only numbers and versions are stored."""
        if not self._ledger:
            return []
        provenance = read_all_provenance(self._store)
        found: list[SourceFacts] = []
        for number, producer in enumerate(self._ledger.plan.producers):
            history = history_of(self._ledger, number, provenance)
            makers = [history.fingerprints[name] for name in history.fingerprints if name in history.makers]
            values: dict[Kind, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
            for name, (kind, text) in dict.fromkeys(item for maker in makers for item in maker.values.items()):
                if kind not in (Kind.ASIDE, Kind.IMPORT, Kind.FUNCTION):
                    values[kind if kind is Kind.LIBRARY else Kind.DATA][name].append(text.partition(" #")[0])
            found.append(
                {
                    "feature": producer.name,
                    "version": None if producer.code.startswith(("source", "object")) else producer.code,
                    "code": sorted({name for maker in makers for name in maker.code} - {ROOT}),
                    "values": dict(sorted(values[Kind.DATA].items())),
                    "libraries": dict(sorted(values[Kind.LIBRARY].items())),
                    "changed_since": history.changed_since(),
                    "kept": producer.kept or any(verdict.result is Result.KEPT for _, verdict in history.verdicts),
                    "unrecorded": UNRECORDED in history.makers,
                    "conflicts": [conflict.reason for conflict in history.conflicts()],
                }
            )
        return found

    def _features(self, footer: Footer) -> dict[str, FeatureFacts]:
        """A packed record's bytes are shared out by its features' uncompressed sizes."""
        stored: dict[str, float] = defaultdict(float)
        raw: Counter[str] = Counter()
        codecs: dict[str, set[str]] = defaultdict(set)
        for array, file_sizes, raw_sizes in self._arrays(footer):
            inside = [
                name
                for name, producer in footer.features.items()
                if producer == array.producer and array.feature in (None, name)
            ]
            raw.update({name: int(sizes.sum()) for name, sizes in raw_sizes.items()})
            total = sum(raw_sizes.values()) + len(inside)
            for feature in inside:
                stored[feature] += float((file_sizes * ((raw_sizes.get(feature, 0) + 1) / total)).sum())
                codecs[feature].add("uncompressed" if array.codec.name == "none" else array.codec.name)
        features = {
            name: FeatureFacts(bytes=round(stored[name]), raw_bytes=raw[name], codecs=sorted(codecs[name]), leaves={})
            for name in footer.features
        }
        for path, leaf in schema.settle(footer.schema).items():
            spelled = "".join("[]" if step is None else f".{step}" for step in path)[1:]
            described = LeafFacts(kind=leaf.kind, dtype=leaf.dtype, min_shape=leaf.low, max_shape=leaf.high)
            features[path[0]]["leaves"][spelled] = described
        return features

    def _arrays(self, footer: Footer) -> Iterator[tuple[Array, Ints, dict[str, Ints]]]:
        """For each array of some like shards: its files' sizes, and its features' uncompressed ones where known."""
        for number, shards in groups_of(footer.shard_layouts):
            arrays = footer.layouts[number]
            file_sizes = footer.shard_table[shards, 2:]
            if not self._ledger:
                yield from ((array, sizes, {}) for array, sizes in zip(arrays, file_sizes.T))
                continue
            receipts = self._ledger.receipts
            for pattern, _, numbers in receipts.by_pattern(receipts.places_of(hex_ids(footer.shard_ids[shards]))[0]):
                for array, size, _, raw in pattern.arrays:
                    if array in arrays:
                        yield array, numbers[:, size], {name: numbers[:, place] for name, place in raw.items()}

    def _nodes(self) -> list[NodeFacts]:
        """The newest run of each rank, a live one first; and then the elastic runs of the latest build."""
        if not self._runs:
            return []
        count = self._runs[-1].num_nodes
        nodes = {rank: NodeFacts(rank=rank, state="not started") for rank in range(min(count, 4096))}
        for run in sorted(self._runs, key=lambda run: run.is_live):
            if run.num_nodes and (run.num_nodes == count or run.is_live):
                nodes[run.rank] = _node_facts(run)
        latest: list[Run] = []  # since the last pause in which no elastic run was heard of
        heard_until = 0.0
        for run in self._runs:
            if run.num_nodes or run.started > heard_until:
                latest = []
            if not run.num_nodes:
                latest.append(run)
                heard_until = max(heard_until, run.updated + _BETWEEN_BUILDS)
        shown = {run.id for run in latest}
        elastic = [run for run in self._runs if not run.num_nodes and (run.id in shown or run.is_live)]
        return [*nodes.values(), *map(_node_facts, sorted(elastic, key=lambda run: run.host_name))]

    @property
    def skipped(self) -> int:
        return self._ledger.counts().skipped if self._ledger else 0

    def _skips(self) -> list[tuple[str, int]]:
        counts: Counter[str] = Counter()
        firsts: dict[str, str] = {}
        for cause, count in self._ledger.skip_causes() if self._ledger else ():
            counts[firsts.setdefault(cause.kind, cause.line or "(no reason given)")] += count
        return counts.most_common(10)

    def failures(self) -> Iterator[Failure]:
        return self._ledger.failures() if self._ledger else iter(())

    def cause_lines(self) -> list[str]:
        return show_groups(grouped(self.failures()), limit=20)

    def failure_rows(self) -> list[FailureFacts]:
        return [
            {"key": f.key, "input": f.input, "cause": f.cause.line, "traceback": f.cause.trace} for f in self.failures()
        ]

    def failure_lines(self) -> Iterator[str]:
        """A traceback is shown for the first failure of its kind."""
        seen = set()
        for failure in self.failures():
            yield f"{show_text(label(failure))}: {show_text(failure.cause.line)}"
            if failure.cause.kind not in seen:
                seen.add(failure.cause.kind)
                yield from show_trace(failure.cause.trace, "    ")
        if not seen:
            yield "No failures."
