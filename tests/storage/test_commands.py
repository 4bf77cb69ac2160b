"""Whole builds and every command, with the cache or the inputs on a server."""

import json
import os
import random
import re
import shutil
import sqlite3
import struct
import sys
import time
import zlib
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner
from numcodecs import blosc

import featcache as fc
from featcache.cli import featcache as commands
from tests.storage import jobs, servers

JOBS = jobs.__file__
CACHE_COMMANDS = ["index", "info", "verify", "clean", "show"]


def run(*args):
    """A command in this process, which has paid for importing the clients."""
    result = CliRunner().invoke(commands, list(map(str, args)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def check(dataset, shift=0):
    assert [jobs.same(sample, index + shift) for index, sample in enumerate(dataset)] == [True] * jobs.COUNT
    assert dataset.tags["key"].to_pylist() == [f"s{index}" for index in range(jobs.COUNT)]


def write_logs(place, count):
    for number in range(count):
        path = place.folder / f"log{number}.db"
        with closing(sqlite3.connect(path)) as log, log:
            log.execute("create table rows (value)")
            log.executemany("insert into rows values (?)", [(number,), (number + 100,)])
        if not place.url.startswith("http"):
            place.fs().pipe_file(f"{place.url}/logs/{path.name}", path.read_bytes())


@pytest.mark.parametrize("kind", ["s3", "gcs"])
def test_every_command(request, kind, cli, tmp_path, own_temporary_folder):
    place = request.getfixturevalue(kind)
    url, fs = f"{place.url}/a cache", place.fs()
    job = [f"{JOBS}:Numbers", "--out", url, "--workers", 1, "--num-nodes", 2]
    cli("build", *job, "--node-rank", 0)
    assert json.loads(run("info", url, "--json"))["complete"] is False
    with pytest.raises(fc.CacheError, match="not indexed"):
        fc.open(url)
    with pytest.raises(fc.BuildError, match="rank 1 of 2"):
        run("index", url)
    before = fs.find(url)
    assert "3 inputs, 60 samples" in cli("plan", *job).stdout
    assert fs.find(url) == before
    assert fc.build(jobs.Numbers(), url, node_rank=1, num_nodes=2, workers=1).computed == jobs.COUNT // 2
    run("index", url)
    check(fc.open(url))
    facts = json.loads(run("info", url, "--json"))
    assert (facts["samples"], facts["complete"], facts["failures"]) == (jobs.COUNT, True, 0)
    assert "ragged" in run("info", url)
    assert "s77" in run("show", url, "--index", 77)
    assert "Intact" in run("verify", url)

    stray = f"{url}/shards/{'0' * 24}/fixed/c.0.0"
    fs.pipe_file(stray, b"of a killed run")
    run("clean", url, "--older-than", 0)
    assert not fs.exists(stray)

    path = sorted(name for name in fs.find(f"{url}/shards") if name.endswith("fixed/c.0.0"))[0]
    data = fs.cat_file(path)
    fs.pipe_file(path, bytes([data[0] ^ 1]) + data[1:])
    with pytest.raises(fc.CorruptError, match=r"sample 's\d+'.*fails its checksum"):
        list(fc.open(url))
    with pytest.raises(fc.CorruptError, match="Damaged: 1 sample"):
        run("verify", url)
    run("verify", url, "--repair")
    assert fc.build(jobs.Numbers(), url, workers=1).computed == 1
    check(fc.open(url))
    assert [path.name for path in own_temporary_folder.iterdir() if "indexes" not in path.name] == []

    if sys.version_info >= (3, 11):
        import zarr

        run("export", url, f"{place.url}/out.zarr")
        fs.get(f"{place.url}/out.zarr", str(tmp_path / "out.zarr"), recursive=True)
        wanted = [jobs.expected(index)["fixed"] for index in range(jobs.COUNT)]
        assert np.array_equal(zarr.open_group(tmp_path / "out.zarr", mode="r")["fixed"][:], wanted)


def test_a_web_server_is_for_reading(web, built, tmp_path):
    web.put(built)
    check(fc.open(web.url))
    assert "s77" in run("show", web.url, "s77")
    assert json.loads(run("info", web.url, "--json"))["samples"] == jobs.COUNT
    assert "Intact" in run("verify", web.url)
    if sys.version_info >= (3, 11):
        assert f"{jobs.COUNT} samples" in run("export", web.url, tmp_path / "out.zarr")
    for command in ("index", "clean"):
        with pytest.raises(fc.UsageError, match="s3://"):
            run(command, web.url)
    with pytest.raises(fc.UsageError, match="s3://"):
        fc.build(jobs.Numbers(), f"{web.url}/new")
    assert {r.method for r in web.proxy.requests()} == {"GET"}


def test_another_fsspec_filesystem(tmp_path):
    url = f"dir://cache::file://{tmp_path}"
    fc.build(jobs.Numbers(), url, workers=1)
    check(fc.open(url))
    check(fc.open(tmp_path / "cache"))
    assert "Intact" in run("verify", url)
    archive = shutil.make_archive(str(tmp_path / "cache"), "zip", tmp_path, "cache")
    check(fc.open(f"zip://cache::{archive}"))


def test_a_build_through_faults_is_exact(s3):
    s3.proxy.set(latency=0.005, busy=0.08, throttle=0.06, cut=0.08, drop=0.06)
    report = fc.build(jobs.Numbers(), s3.url, workers=2, shard_size="20K")
    assert (report.computed, report.failures) == (jobs.COUNT, 0)
    assert {r.fault for r in s3.proxy.requests()} == {"", "busy", "throttle", "cut", "drop"}
    s3.proxy.set()
    check(fc.open(s3.url))
    assert "Intact" in run("verify", s3.url)


def test_a_refused_upload_ends_the_build_and_the_next_goes_on(s3):
    s3.proxy.set(refuse=1, only=f"PUT /{s3.url[5:]}/shards")
    with pytest.raises(fc.StorageError, match=r"Cannot write s3://.*/shards/.*access was refused"):
        fc.build(jobs.Numbers(), s3.url, workers=1, shard_size="20K")
    refused = [r.target for r in s3.proxy.requests() if r.fault]
    assert len(set(refused)) == len(refused) <= 5
    s3.proxy.set()
    fc.build(jobs.Numbers(), s3.url, workers=1)
    check(fc.open(s3.url))


def test_uploads_overlap_with_compute(s3):
    s3.proxy.set(stall=1, only=f"PUT /{s3.url[5:]}/shards", limit=1)
    options = {"config_kwargs": {"read_timeout": 2}}
    fc.build(jobs.Watcher(s3.proxy.url[7:]), s3.url, workers=1, shard_size="16K", storage_options=options)
    assert [sample["during_upload"] for sample in fc.open(s3.url)] == [False, True]


@pytest.mark.parametrize("kind", ["s3", "gcs"])
def test_a_remote_input_is_fetched_once_by_its_node_and_removed(request, kind, tmp_path, own_temporary_folder):
    place = request.getfixturevalue(kind)._replace(folder=tmp_path)
    write_logs(place, 4)
    fetched = []
    for rank in (0, 1, 0):
        place.proxy.set()
        fc.build(
            jobs.Logs(), tmp_path / "cache", inputs=f"{place.url}/logs/*.db", node_rank=rank, num_nodes=2, workers=1
        )
        gets = [r.target for r in place.proxy.requests() if r.method == "GET" and not r.target.startswith("/storage/")]
        fetched.append([target.split(".db")[0][-4:] for target in gets if ".db" in target])
    assert [len(names) for names in fetched] == [2, 2, 0]
    assert sorted(fetched[0] + fetched[1]) == ["log0", "log1", "log2", "log3"]
    fc.index(tmp_path / "cache")
    dataset = fc.open(tmp_path / "cache")
    assert dataset.tags["input"].to_pylist() == [f"log{number}.db" for number in range(4)]
    for number, sample in enumerate(dataset):
        assert (sample["values"].tolist(), sample["copies"]) == ([number, number + 100], 1)
        assert Path(sample["path"]).is_relative_to(own_temporary_folder)
    assert list(own_temporary_folder.iterdir()) == []


def test_remote_folders_arrive_whole_and_a_changed_one_is_computed_again(s3, tmp_path):
    fs, url = s3.fs(), f"{s3.url}/in"
    files = {"a/one": b"first", "b/large": random.Random(0).randbytes(41 << 20), "b/deep/empty": b"", "b/z": b"z"}
    fs.pipe({f"{url}/{name}": data for name, data in files.items()})
    s3.proxy.set(cut=1, only=f"GET /{url[5:]}/b/", limit=2)
    fc.build(jobs.Folders(), tmp_path, inputs=[f"{url}/a", f"{url}/b"], workers=1)
    assert sum(r.fault == "cut" for r in s3.proxy.requests()) == 2
    files["a/one"] = b"other"
    fs.pipe_file(f"{url}/a/one", b"other")
    assert fc.build(jobs.Folders(), tmp_path, inputs=[f"{url}/a", f"{url}/b"], workers=1).computed == 1
    found = {name: value for sample in fc.open(tmp_path) for name, value in sample["files"].items()}
    assert found == {name: zlib.crc32(data) for name, data in files.items()}


def test_an_input_replaced_during_its_fetch_fails(web, tmp_path):
    path = web.folder / "large"
    path.write_bytes(bytes(9 << 20))
    web.proxy.set(latency=0.2)
    with ThreadPoolExecutor(1) as thread:
        build = thread.submit(fc.build, jobs.first_bytes, tmp_path, inputs=f"{web.url}/large", workers=1)
        while not build.done():
            os.utime(path)
            time.sleep(0.02)
    with pytest.raises(fc.BuildError, match="changed while it was being fetched"):
        build.result()


def test_storage_options_reach_everything_and_are_written_nowhere(s3, cli, monkeypatch, tmp_path):
    fs, url = s3.fs(), f"{s3.url}/cache"
    fs.pipe({f"{s3.url}/in/{name}": name.encode() for name in "ab"})
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
        monkeypatch.setenv(name, "wrong")
    monkeypatch.setenv("AWS_ENDPOINT_URL", "http://127.0.0.1:9")
    options = {"key": servers.KEY, "secret": servers.SECRET, "endpoint_url": s3.proxy.url}
    flag = ["--storage-options", json.dumps(options)]
    done = cli("build", f"{JOBS}:Streams", "--out", url, "--inputs", f"{s3.url}/in", "--workers", 1, *flag)
    dataset = fc.open(url, storage_options=options, cache_dir=tmp_path)
    assert list(dataset) == [{"head": b"a", "remote": True}, {"head": b"b", "remote": True}]
    texts = [done.stdout, done.stderr, repr(dataset), *(run(command, url, *flag) for command in CACHE_COMMANDS)]
    files = [*fs.cat(fs.find(url)).values(), *(path.read_bytes() for path in tmp_path.rglob("*.*"))]
    assert "Streams" in readable(files)
    for secret in (servers.KEY, servers.SECRET):
        assert secret not in readable(files) + "".join(texts)


def test_a_signed_input_leaves_no_secret(web, cli, tmp_path):
    for name in ("good", "bad"):
        (web.folder / name).write_text(name)
    word = "hush" + "hush"
    urls = [f"{web.url.replace('//', f'//me:{word}@')}/{name}?signature={word}" for name in ("good", "bad")]
    done = cli("build", f"{JOBS}:first_bytes", "--out", tmp_path, "--inputs", *urls, "--max-failures", 1)
    assert list(fc.open(tmp_path)) == [{"head": b"good"}]
    assert all(r.target.endswith(word) for r in web.proxy.requests())
    texts = [done.stdout, done.stderr, run("info", tmp_path, "--failures"), str(fc.open(tmp_path).tags)]
    written = readable([path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()])
    assert "cannot parse" in texts[2]
    assert "cannot parse" in written
    assert word not in written + "".join(texts)


def readable(files):
    """The files' bytes and, since plans and receipts are compressed, those of each Blosc frame in them."""
    parts = list(files)
    for data in files:
        for match in re.finditer(b"\x02\x01", data):
            frame = data[match.start() :]
            size, _, length = struct.unpack("<III", frame[4:16].ljust(12))
            if 16 <= length <= len(frame) and size < 1 << 20:
                with suppress(RuntimeError):
                    parts.append(blosc.decompress(frame[:length]))
    return b"".join(parts).decode("latin-1")


@pytest.mark.parametrize("kind", ["s3", "gcs"])
def test_a_missing_bucket_or_a_refusal_fails_at_once(request, kind, tmp_path):
    place = request.getfixturevalue(kind)
    attempts = [
        fc.open,
        lambda url: fc.build(jobs.Numbers(), url),
        lambda url: fc.build(jobs.Logs(), tmp_path / "cache", inputs=f"{url}/*.db"),
        *(lambda url, command=command: run(command, url) for command in CACHE_COMMANDS),
    ]
    for attempt in attempts:
        place.proxy.set()
        with pytest.raises(fc.StorageError, match=r"bucket 'absent' .* does not exist"):
            attempt(place.url.replace("bucket", "absent"))
        assert len(place.proxy.requests()) <= 4
        place.proxy.set(refuse=1)
        with pytest.raises(fc.StorageError, match="access was refused"):
            attempt(place.url)
        assert len(place.proxy.requests()) <= 2
    assert not (tmp_path / "cache").exists()


def test_a_missing_extra_is_named(cli, tmp_path):
    (tmp_path / "s3fs.py").write_text("raise ModuleNotFoundError('s3fs')")
    for places in (["--out", "s3://bucket/x"], ["--out", tmp_path / "cache", "--inputs", "s3://bucket/x"]):
        error = cli("build", f"{JOBS}:Numbers", *places, env={"PYTHONPATH": tmp_path}, status=2).stderr
        assert 'needs s3fs. In featcache\'s folder, run: pip install ".[s3]"' in error
        assert "Traceback" not in error
