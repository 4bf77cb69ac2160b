"""One small adapter for each library, in the fastest configuration that we found. Each imports its library late.

Here are featcache and its closest peers; `stores` has the others.
"""

from __future__ import annotations

import os
import sys
import types
from collections.abc import Iterator
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.peers import records
from benchmarks.peers.workloads import Sample, Workload
from benchmarks.report import FIRST_RELEASE, ROOT

BATCH = 64
ENDLESS = 10**8  # the samples of an epoch that no measurement reaches the end of


class Adapter:
    """A library's copy of one workload, in one folder. Once open, it is a map-style dataset.

    A subclass's docstring is printed as the library's configuration.
    """

    name = ""
    module = ""
    package = ""
    random_access = True
    shuffles_all = True  # whether its own loader draws each batch from all the samples
    start_method = "fork"

    def __init__(self, workload: Workload, folder: Path) -> None:
        self.workload = workload
        self.folder = folder

    def load(self) -> Any:
        """Import the library."""
        return import_module(self.module)

    def load_builder(self) -> None:
        """Import what a build needs in the calling process."""
        self.load()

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

    def loader(self, workers: int, endless: bool) -> Any:
        """Shuffled, padded and masked batches, as the library's own users would make them."""
        return self.stock_loader(workers, endless)

    def stock_loader(self, workers: int, endless: bool) -> Any:
        """Such batches from torch's DataLoader and the benchmark's collate function."""
        from torch.utils.data import RandomSampler

        sampler = RandomSampler(self, num_samples=ENDLESS if endless else None)
        return self._data_loader(self, workers, sampler=sampler, worker_init_fn=self._reopen)

    def featcache_loader(self, workers: int, endless: bool) -> Any:
        """Such batches from featcache's loader and the benchmark's collate function."""
        from benchmarks.peers.batches import collate
        from featcache.torch import Sampler, loader

        sampler = Sampler(self, num_samples=ENDLESS if endless else None)
        options = {"collate_fn": partial(collate, self.workload, shared=False), "worker_init_fn": self._reopen}
        return loader(self, BATCH, sampler=sampler, **options, **self._workers(workers))

    def bucket_loader(self, url: str, local: Path, workers: int) -> Any:
        """One shuffled epoch from a copy of the folder on S3, with `local` for what the library keeps."""
        raise NotImplementedError

    def _reopen(self, worker: int) -> None:
        self.open()  # Forked workers would share their files' positions.

    def _workers(self, workers: int) -> dict[str, Any]:
        return {"num_workers": workers, "multiprocessing_context": self.start_method if workers else None}

    def _data_loader(self, dataset: Any, workers: int, **options: Any) -> Any:
        from torch.utils.data import DataLoader

        from benchmarks.peers.batches import collate

        options |= self._workers(workers)
        return DataLoader(dataset, BATCH, collate_fn=partial(collate, self.workload), **options)

    def _stream_loader(self, stream: Any, workers: int, endless: bool) -> Any:
        from benchmarks.peers.batches import Repeated

        return self._data_loader(Repeated(stream) if endless else stream, workers)


class Featcache(Adapter):
    """Default settings. Checks a crc32c on every read, and returns writable arrays."""

    name = "featcache"
    module = "featcache"
    options: tuple[tuple[str, Any], ...] = ()

    def load_builder(self) -> None:
        self.load().build  # noqa: B018 (it is imported when it is first named)

    def build(self) -> None:
        workload = self.workload

        def samples(number: int) -> list[Sample]:
            return workload.read(number)  # a block at once, as HF's batched `map` has it

        self.load().build(samples, self.folder, inputs=list(range(workload.inputs)), workers=2, **dict(self.options))

    def open(self) -> None:
        self.data = self.load().open(self.folder)

    def __getitems__(self, indices: list[int]) -> Any:
        return self.data.__getitems__(indices)

    def featcache_loader(self, workers: int, endless: bool) -> Any:
        """With featcache's own collation, which decodes into the batch."""
        from featcache.torch import Sampler, loader

        sampler = Sampler(self.data, num_samples=ENDLESS if endless else None)
        return loader(self.data, BATCH, sampler=sampler, num_workers=workers)

    loader = featcache_loader

    def bucket_loader(self, url: str, local: Path, workers: int) -> Any:
        self.data = self.load().open(url, cache_dir=local)
        return self.loader(workers, endless=False)


class FeatcacheRaw(Featcache):
    """The same with `--codec none`."""

    name = "featcache, codec none"
    options = (("codec", "none"),)


class Release1(Featcache):
    """The first release, with default settings, reading a cache that it has built."""

    name = "featcache, release 1"

    def load(self) -> Any:
        """It needs a process of its own, whose children must find the same code."""
        if "featcache" not in sys.modules:
            os.chdir(FIRST_RELEASE)
            os.environ["PYTHONPATH"] = f"{FIRST_RELEASE}{os.pathsep}{ROOT}"
            sys.path.insert(0, str(FIRST_RELEASE))
        module = super().load()
        if not Path(module.__file__).is_relative_to(FIRST_RELEASE):
            raise AssertionError(f"{module.__file__} is not the first release's")
        return module


def _lit_records(workload: Workload, number: int) -> Iterator[bytes]:
    yield from map(records.encode, workload.read(number))


def _lit_record(workload: Workload, number: int) -> bytes:
    (sample,) = workload.read(number)
    return records.encode(sample)


def _lit_sample(view: memoryview) -> Sample:
    return records.decode(np.frombuffer(view, np.uint8))  # This holds the view, or the chunk is unmapped under us.


def _lit_copy(view: memoryview) -> Sample:
    return records.decode(bytes(view))  # A downloaded chunk is unmapped even while a view of it is held.


class LitData(Adapter):
    """One record a sample, 64 MB chunks, forked build workers, `batch_decode=0` for random reads. Its loader is its
    own stream, which shuffles the chunks and within each, not across them; featcache's loader reads it by index."""

    name = "litData"
    module = "litdata"
    package = "litdata"
    shuffles_all = False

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

    def stock_loader(self, workers: int, endless: bool) -> Any:
        stream = self.load().StreamingDataset(str(self.folder), shuffle=True, transform=_lit_sample)
        return self._stream_loader(stream, workers, endless)

    def bucket_loader(self, url: str, local: Path, workers: int) -> Any:
        # It has no option for an endpoint without TLS.
        import_module("litdata.streaming.downloader")._OBSTORE_CLIENT_OPTIONS["allow_http"] = True
        # With the endpoint among its options, it never asks a cloud's metadata service for credentials.
        options = {"storage_options": {"endpoint_url": os.environ["AWS_ENDPOINT_URL"]}, "max_pre_download": 4}
        stream = self.load().StreamingDataset(url, str(local), shuffle=True, transform=_lit_copy, **options)
        return self._data_loader(stream, workers)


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

    def bucket_loader(self, url: str, local: Path, workers: int) -> Any:
        class Decoded(self.load().StreamingDataset):
            def get_item(self, *args: Any, **keywords: Any) -> Sample:
                return records.decode(super().get_item(*args, **keywords)["record"])

        os.environ["S3_ENDPOINT_URL"] = os.environ["AWS_ENDPOINT_URL"]
        # By default it would shuffle across all these shards, and wait for each before its first batch.
        ahead = {"shuffle_block_size": 2048, "predownload": 2048}
        stream = Decoded(remote=url, local=str(local), batch_size=BATCH, shuffle=True, **ahead)
        return self._data_loader(stream, workers)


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
