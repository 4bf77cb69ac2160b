"""Rows as inputs: ten million of them, a tokenizer beside HF datasets, and a later run of `fc.cache`. Needs Linux."""

from __future__ import annotations

import contextlib
import os
import shutil
import subprocess
import sys
import sysconfig
import textwrap
import time
from pathlib import Path

import psutil
import pyarrow as pa
import pyarrow.parquet as pq

import featcache as fc
from benchmarks.report import (
    ROOT,
    Target,
    arguments,
    comparisons,
    folder_bytes,
    interleave,
    limit,
    log,
    number,
    part,
    table,
    targets,
    work_folder,
)

MB = 2**20
WORKERS = 2
TOKENIZER = "openai-community/gpt2"


def write_rows(path: Path, count: int) -> None:
    def pieces():
        for start in range(0, count, 500_000):
            yield range(start, min(start + 500_000, count))

    if path.suffix == ".jsonl":
        with path.open("w") as file:
            for numbers in pieces():
                file.writelines(f'{{"id": "doc{n}", "text": "the text of row {n}"}}\n' for n in numbers)
        return
    with pq.ParquetWriter(path, pa.schema([("id", pa.string()), ("text", pa.string())])) as writer:
        for numbers in pieces():
            ids, texts = [f"doc{n}" for n in numbers], [f"the text of row {n}" for n in numbers]
            writer.write_table(pa.table({"id": ids, "text": texts}))


def many_rows(folder: Path, name: str, count: int) -> list[object]:
    """The supervisor is the command's own process. It finds the rows, runs the workers and writes the manifest."""
    log(name)
    source, cache = folder / name, folder / "cache"
    write_rows(source, count)
    command = [sys.executable, "-m", "featcache", "build", "benchmarks.rows_jobs:sizes", "--rows", source]
    command += ["--out", cache, "--workers", str(WORKERS), "--batch-size", "1000"]
    times, peak = [], 0
    for _ in ("first", "again"):
        start = time.perf_counter()
        with psutil.Popen(command, cwd=ROOT, stdout=subprocess.DEVNULL) as process:
            while process.poll() is None:
                with contextlib.suppress(OSError, IndexError):
                    status = Path(f"/proc/{process.pid}/status").read_text()
                    peak = max(peak, 1024 * int(status.split("VmHWM:")[1].split()[0]))
                time.sleep(0.02)
        times.append(time.perf_counter() - start)
        if process.returncode:
            raise RuntimeError(f"{name}: the build ended with status {process.returncode}")
    ds = fc.open(cache)
    for row in (0, count // 3, count - 1):
        if len(ds) != count or (ds.key(row), ds[row]["size"]) != (f"{name}/{row}", len(f"the text of row {row}")):
            raise AssertionError(f"{name}: the cache holds wrong samples")
    # manifest.parquet is a second name of the file in manifests/.
    books = folder_bytes(cache) - folder_bytes(cache / "shards") - (cache / "manifest.parquet").stat().st_size
    row = [name, f"{count:,}", source.stat().st_size / MB, peak / MB, books / count, *times]
    shutil.rmtree(cache)
    source.unlink()
    return row


def write_corpus(path: Path, size: int) -> int:
    """The paragraphs of the standard library's source, which is prose and code, repeated up to a size."""
    files = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    paragraphs = [text for file in files for text in file.read_text("utf-8").split("\n\n") if len(text) > 80]
    texts = paragraphs * max(1, round(size / sum(map(len, paragraphs))))
    pq.write_table(pa.table({"text": texts}), path, row_group_size=50_000)
    return len(texts)


def timed(folder: Path, imports: str, work: str, after: str = "") -> float:
    """In a new interpreter, with its imports left out."""
    script = f"{imports}\nimport time\nstart = time.perf_counter()\n{work}\ntook = time.perf_counter() - start\n"
    env = {**os.environ, "TOKENIZERS_PARALLELISM": "false", "HF_HOME": str(folder / "hf"), "HF_HUB_OFFLINE": "1"}
    command = [sys.executable, "-c", f"{script}{after}\nprint(took)"]
    done = subprocess.run(command, cwd=ROOT, env=env, capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(done.stderr)
    return float(done.stdout.split()[-1])


def tokenising(folder: Path, size: int) -> list[Target]:
    from huggingface_hub import hf_hub_download

    file = shutil.copy(hf_hub_download(TOKENIZER, "tokenizer.json"), folder)
    corpus, ours, theirs = (str(folder / name) for name in ("corpus.parquet", "ours", "theirs"))
    count = write_corpus(Path(corpus), size)

    def with_featcache() -> float:
        log("tokenising with featcache")
        shutil.rmtree(ours, ignore_errors=True)
        imports = "from featcache import build, rows\nfrom benchmarks.rows_jobs import tokenise"
        options = f"settings={{'file': {file!r}}}, batch_size=1000, workers={WORKERS}"
        return timed(folder, imports, f"build(tokenise, {ours!r}, inputs=rows({corpus!r}), {options})")

    def with_datasets() -> float:
        log("tokenising with HF datasets")
        shutil.rmtree(theirs, ignore_errors=True)
        imports = f"""
            import datasets, featcache as fc
            from benchmarks.rows_jobs import token_ids
            corpus = datasets.Dataset.from_parquet({corpus!r}, cache_dir={theirs!r})
        """
        options = f"batched=True, num_proc={WORKERS}, remove_columns=['text'], fn_kwargs={{'file': {file!r}}}"
        work = f"mapped = corpus.map(token_ids, input_columns='text', {options})"
        compare = f"ds = fc.open({ours!r})\nassert all(ds[n] == mapped[n] for n in range(0, {count}, 997))"
        return timed(folder, textwrap.dedent(imports), work, compare)

    took = {"featcache": with_featcache(), "datasets": with_datasets()}
    measure = f"seconds to tokenise {count:,} rows, beside HF's `map` alone"
    rows = [Target(measure, took["datasets"], took["featcache"], took["featcache"] / took["datasets"], at_most=1)]
    comparisons(rows)
    return rows


def later_run(folder: Path, length: int, rounds: int) -> list[Target]:
    files = min(length, 5000)
    (folder / "files").mkdir()
    for index in range(files):
        (folder / "files" / f"{index}.npy").write_bytes(os.urandom(50_000))
    inside, cache, label = str(folder / "files"), str(folder / "pictures"), (length - 1) % 1000
    making = f"from benchmarks.rows_jobs import Pictures\ndataset = Pictures({inside!r}, {files}, {length})"
    work = f"import featcache as fc\nassert fc.cache(dataset, {cache!r})[-1][1] == {label}"
    log("fc.cache")
    timed(folder, making, work)
    took = interleave({"again": lambda: timed(folder, making, work)}, rounds)["again"]
    print(f"A later `fc.cache` of a Dataset of {length:,} files takes {number(took)} s, featcache's import included.\n")
    return [limit("seconds for a later `fc.cache`", took, 1.0)]


def ten_million(folder: Path, count: int) -> list[Target]:
    rows = [many_rows(folder, name, count) for name in ("rows.jsonl", "rows.parquet")]
    header = ["source", "rows", "MB", "supervisor's peak (MB)", "bookkeeping (bytes a row)", "build (s)", "again (s)"]
    table(header, rows)
    peak, books = (max(row[column] for row in rows) for column in (3, 4))
    return [limit("supervisor's peak (MB)", peak, 300), limit("bookkeeping (bytes a row)", books, 40)]


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("--only", choices=["many", "tokenise", "cache"])
    args = parser.parse_args()
    count, size, length, rounds = (100_000, 4 * MB, 2000, 1) if args.quick else (10_000_000, 100 * MB, 1_280_000, 3)
    found = []
    with work_folder("rows") as folder:
        parts = {
            "tokenise": lambda: tokenising(folder, size),
            "many": lambda: ten_million(folder, count),
            "cache": lambda: later_run(folder, length, rounds),
        }
        for name in [args.only] if args.only else parts:
            with part(name):
                found += parts[name]()
    targets(found)


if __name__ == "__main__":
    main()
