"""One small adapter for each library, in the fastest configuration that we found. Each imports its library late."""

from __future__ import annotations

import gzip
import os
import pickle
import sys
import types
from array import array
from collections.abc import Iterator
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.peers import records
from benchmarks.peers.workloads import Sample, Workload

BATCH = 64


class Adapter:
    """A library's copy of one workload, in one folder. Once open, it is a map-style dataset.

    A subclass's docstring is printed as the library's configuration.
    """

    name = ""
    module = ""
    package = ""
    random_access = True
    start_method = "fork"

    def __init__(self, workload: Workload, folder: Path) -> None:
        self.workload = workload
        self.folder = folder

    def load(self) -> Any:
        """Import the library."""
        return import_module(self.module)

    def write(self) -> None:
        """Store the workload in order."""
        self.build()

    def build(self) -> None:
        """Store the workload with two workers, where the library has a builder."""
        raise NotImplementedError

    def open(self) -> None:
        self.data: Any = None

    def __len__(self) -> int:
        return len(self.data)

    def __getitem__(self, index: int) -> Sample:
        return self.data[index]

    def __iter__(self) -> Iterator[Sample]:
        return (self[index] for index in range(len(self)))

    def loader(self, workers: int) -> Any:
        """Shuffled, padded and masked batches."""
        return self._loader(self, workers, shuffle=True, worker_init_fn=self._reopen)

    def _reopen(self, worker: int) -> None:
        self.open()  # Forked workers would share their files' positions.

    def _loader(self, dataset: Any, workers: int, **options: Any) -> Any:
        from torch.utils.data import DataLoader

        from benchmarks.peers.batches import collate

        if workers:
            options |= {"persistent_workers": True, "multiprocessing_context": self.start_method}
        return DataLoader(dataset, BATCH, num_workers=workers, collate_fn=partial(collate, self.workload), **options)


class Featcache(Adapter):
    """Default settings. Checks a crc32c on every read, and returns writable arrays."""

    name = "featcache"
    module = "featcache"
    options: tuple[tuple[str, Any], ...] = ()

    def build(self) -> None:
        workload = self.workload

        def samples(number: int) -> Iterator[Sample]:
            yield from workload.read(number)

        self.load().build(samples, self.folder, inputs=list(range(workload.inputs)), workers=2, **dict(self.options))

    def open(self) -> None:
        self.data = self.load().open(self.folder)

    def loader(self, workers: int) -> Any:
        from featcache.torch import loader

        return loader(self.data, BATCH, shuffle=True, num_workers=workers, persistent_workers=workers > 0)


class FeatcacheRaw(Featcache):
    """The same with `--codec none`."""

    name = "featcache, codec none"
    options = (("codec", "none"),)


def _lit_records(workload: Workload, number: int) -> Iterator[bytes]:
    yield from map(records.encode, workload.read(number))


def _lit_record(workload: Workload, number: int) -> bytes:
    (sample,) = workload.read(number)
    return records.encode(sample)


def _lit_sample(view: memoryview) -> Sample:
    return records.decode(np.frombuffer(view, np.uint8))  # This holds the view, or the chunk is unmapped under us.


class LitData(Adapter):
    """One record a sample, 64 MB chunks, forked build workers, `batch_decode=0` for random reads. Its loader is its
    own stream, which shuffles the chunks and within each, not across them."""

    name = "litData"
    module = "litdata"
    package = "litdata"

    def write(self) -> None:
        self.build(num_workers=1, keep_data_ordered=True)

    def build(self, **options: Any) -> None:
        # It empties these two folders, which by default are shared ones in the system's temporary folder.
        os.environ["DATA_OPTIMIZER_CACHE_FOLDER"] = f"{self.folder}.chunks"
        os.environ["DATA_OPTIMIZER_DATA_CACHE_FOLDER"] = f"{self.folder}.data"
        options = {"num_workers": 2, "chunk_bytes": "64MB", "start_method": "fork", "verbose": False, **options}
        function = _lit_records
        if self.workload.fault:
            # Its checkpoints, one for each chunk, work only with a function that is no generator.
            function = _lit_record
            options |= {"use_checkpoint": True, "chunk_bytes": "1MB"}
        inputs = list(range(self.workload.inputs))
        self.load().optimize(partial(function, self.workload), inputs, str(self.folder), **options)

    def open(self) -> None:
        self.data = self.load().StreamingDataset(str(self.folder), batch_decode=0)

    def __getitem__(self, index: int) -> Sample:
        return records.decode(bytes(self.data[index]))  # It gives a view of the mapped chunk, and has read nothing.

    def loader(self, workers: int) -> Any:
        stream = self.load().StreamingDataset(str(self.folder), shuffle=True, transform=_lit_sample)
        return self._loader(stream, workers)


class Streaming(Adapter):
    """MDS with one `bytes` column of records, read by `LocalDataset`. Imported without its vision, text and loader
    modules, which would add torchvision and transformers to its start-up."""

    name = "MosaicML Streaming"
    module = "streaming"
    package = "mosaicml-streaming"

    def load(self) -> Any:
        for part in ("multimodal", "text", "vision", "base.dataloader"):
            sys.modules.setdefault(f"streaming.{part}", types.ModuleType(part)).StreamingDataLoader = None
        return super().load()

    def write(self) -> None:
        with self.load().MDSWriter(out=str(self.folder), columns={"record": "bytes"}) as writer:
            for sample in self.workload.samples():
                writer.write({"record": records.encode(sample)})

    def open(self) -> None:
        self.data = self.load().LocalDataset(str(self.folder))

    def __getitem__(self, index: int) -> Sample:
        return records.decode(self.data.get_item(index)["record"])


def _hf_columns(workload: Workload, batch: dict[str, list[int]]) -> dict[str, list[bytes]]:
    return records.to_columns(workload, workload.read(batch["input"][0]))


class HuggingFace(Adapter):
    """Binary columns, built by a batched `map` whose own files are the result. Read in Arrow format, a batch
    in one gather."""

    name = "HF datasets"
    module = "datasets"
    package = "datasets"

    def build(self) -> None:
        self.folder.mkdir(exist_ok=True)
        inputs = self.load().Dataset.from_dict({"input": range(self.workload.inputs)})
        inputs.map(
            partial(_hf_columns, self.workload),
            batched=True,
            batch_size=1,
            remove_columns=["input"],
            num_proc=2,
            cache_file_name=str(self.folder / "data.arrow"),
        )

    def open(self) -> None:
        datasets = self.load()
        files = (self.folder / f"data_{part:05}_of_00002.arrow" for part in range(2))
        parts = [datasets.Dataset.from_file(str(file)) for file in files]
        self.data = datasets.concatenate_datasets(parts).with_format("arrow")

    def __getitem__(self, index: int) -> Sample:
        return records.from_row(self.workload, self.data[index])

    def __getitems__(self, indices: list[int]) -> Any:
        return records.from_table(self.workload, self.data[indices])


class Lance(Adapter):
    """Binary columns: of fixed size where the shapes are, else in format 2.0, which compresses nothing. A batch
    is one `take`. Workers are spawned, as it asks."""

    name = "Lance"
    module = "lance"
    package = "pylance"
    start_method = "spawn"

    def write(self) -> None:
        import pyarrow as pa

        blocks = (records.to_columns(self.workload, self.workload.read(i)) for i in range(self.workload.inputs))
        first = records.to_columns(self.workload, self.workload.read(0))
        schema = pa.schema(
            {name: pa.binary(len(values[0]) if self.workload.fixed else -1) for name, values in first.items()}
        )
        batches = (pa.record_batch(block, schema) for block in blocks)
        version = None if self.workload.fixed else "2.0"
        self.load().write_dataset(batches, self.folder, schema, data_storage_version=version)

    def open(self) -> None:
        self.data = self.load().dataset(self.folder)

    def __len__(self) -> int:
        return self.data.count_rows()

    def __getitem__(self, index: int) -> Sample:
        return records.from_row(self.workload, self.data.take([index]))

    def __getitems__(self, indices: list[int]) -> Any:
        return records.from_table(self.workload, self.data.take(indices))


class ArrayRecord(Adapter):
    """Records, `group_size:1,uncompressed`, no read-ahead, no thread pool, a 4 KB buffer. One `read` a sample, which is
    faster than one a batch. Checks every read. Workers are spawned, since forked ones sometimes crash."""

    name = "ArrayRecord"
    start_method = "spawn"
    module = "array_record.python.array_record_module"
    package = "array-record"
    options = "group_size:1,uncompressed"

    def write(self) -> None:
        self.folder.mkdir()
        writer = self.load().ArrayRecordWriter(str(self.folder / "data"), self.options)
        for sample in self.workload.samples():
            writer.write(records.encode(sample))
        writer.close()

    def open(self) -> None:
        options = "readahead_buffer_size:0,max_parallelism:0"
        self.data = self.load().ArrayRecordReader(str(self.folder / "data"), options, file_reader_buffer_size=4096)
        if not self.data.ok():
            self.data.close()  # Only this raises the cause.

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "data": None}

    def __len__(self) -> int:
        return self.data.num_records()

    def __getitem__(self, index: int) -> Sample:
        return records.decode(self.data.read([index])[0])


class ArrayRecordCompressed(ArrayRecord):
    """The same with its default compression."""

    name = "ArrayRecord, compressed"
    options = "group_size:1"


class Granular(Adapter):
    """One `tree` column, with the index in memory."""

    name = "granular"
    module = "granular"
    package = "granular"

    def write(self) -> None:
        granular = self.load()
        with granular.DatasetWriter(self.folder, {"tree": "tree"}, granular.encoders) as writer:
            for sample in self.workload.samples():
                writer.append({"tree": sample})

    def open(self) -> None:
        granular = self.load()
        self.data = granular.DatasetReader(self.folder, granular.decoders)

    def __getitem__(self, index: int) -> Sample:
        return self.data[index]["tree"]


def _web_sample(entry: dict[str, bytes]) -> Sample:
    return records.decode(entry["record"])


class WebDataset(Adapter):
    """Records in eight tar files. It has no random reads: its loader shuffles the files, and a buffer of 100."""

    name = "WebDataset"
    module = "webdataset"
    package = "webdataset"
    random_access = False

    def write(self) -> None:
        self.folder.mkdir()
        each = -(-len(self.workload) // 8)
        with self.load().ShardWriter(str(self.folder / "%d.tar"), maxcount=each, verbose=0) as writer:
            for index, sample in enumerate(self.workload.samples()):
                writer.write({"__key__": str(index), "record": records.encode(sample)})

    def _stream(self, shuffle: int) -> Any:
        return self.load().WebDataset(str(self.folder / "{0..7}.tar"), shardshuffle=shuffle).shuffle(shuffle)

    def __iter__(self) -> Iterator[Sample]:
        return map(_web_sample, self._stream(0))

    def loader(self, workers: int) -> Any:
        return self._loader(self._stream(100).map(_web_sample), workers)


class GzipPickles(Adapter):
    """One gzip pickle (level 1) in a directory for each sample, much as the nuPlan devkit keeps its cache."""

    name = "gzip pickles"
    module = "gzip"

    def write(self) -> None:
        for index, sample in enumerate(self.workload.samples()):
            (self.folder / str(index)).mkdir(parents=True)
            (self.folder / f"{index}/sample.gz").write_bytes(gzip.compress(pickle.dumps(sample, 5), 1))

    def open(self) -> None:
        self.data = [f"{self.folder}/{name}/sample.gz" for name in sorted(os.listdir(self.folder), key=int)]

    def __getitem__(self, index: int) -> Sample:
        with open(self.data[index], "rb", buffering=0) as file:
            return pickle.loads(gzip.decompress(file.read()))


class Bare(Adapter):
    """The machine's limit for uncompressed bytes: one `pread` a sample, or one `write` a sample and an `fsync`. Nothing
    is checked or decoded."""

    name = "bare pread"
    module = "os"

    def build(self) -> None:
        self.folder.mkdir()
        ends = array("q", [0])
        with (self.folder / "data").open("wb") as file:
            for sample in self.workload.samples():
                ends.append(ends[-1] + file.write(records.encode(sample)))
        (self.folder / "ends").write_bytes(ends)

    def open(self) -> None:
        self.ends = array("q", (self.folder / "ends").read_bytes())
        self.data = (self.folder / "data").open("rb", buffering=0)

    def __len__(self) -> int:
        return len(self.ends) - 1

    def __getitem__(self, index: int) -> Any:
        start = self.ends[index]
        return os.pread(self.data.fileno(), self.ends[index + 1] - start, start)


OURS = (Featcache, FeatcacheRaw)
PEERS = (LitData, Streaming, HuggingFace, Lance, ArrayRecord, ArrayRecordCompressed, Granular, WebDataset, GzipPickles)
ALL = (*OURS, *PEERS, Bare)
