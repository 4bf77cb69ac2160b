"""The adapters of the peers that only store, with no builder or stream from a bucket, and the list of all."""

from __future__ import annotations

import gzip
import os
import pickle
from array import array
from collections.abc import Iterator
from typing import Any

from benchmarks.peers import records
from benchmarks.peers.adapters import Adapter, Featcache, FeatcacheRaw, HuggingFace, LitData, Release1, Streaming
from benchmarks.peers.floors import BareBatches
from benchmarks.peers.workloads import Sample


class Lance(Adapter):
    """Binary columns: of fixed size where the shapes are, else in format 2.0, which compresses nothing. A batch
    is one `take`. Workers come from a fork server, since it is not safe to fork."""

    name = "Lance"
    module = "lance"
    package = "pylance"
    start_method = "forkserver"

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
    faster than one a batch. Checks every read. Workers come from a fork server, since forked ones
    sometimes crash."""

    name = "ArrayRecord"
    start_method = "forkserver"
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
    shuffles_all = False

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

    def stock_loader(self, workers: int, endless: bool) -> Any:
        return self._stream_loader(self._stream(100).map(_web_sample), workers, endless)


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
    """The machine's limit for uncompressed bytes: one `pread` a sample. Nothing is checked or decoded."""

    name = "bare pread"
    module = "os"

    def write(self) -> None:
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
ALL = (*OURS, Release1, *PEERS, Bare, BareBatches)
