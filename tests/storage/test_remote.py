"""Every kind of store gives the same answers, with and without faults."""

import gc
import hashlib
import logging
import multiprocessing
import os
import pickle
import random
import sys
import time
import traceback
import tracemalloc
import uuid
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import featcache as fc
from featcache.storage import open_store
from featcache.storage.secrets import public_url
from tests.storage import servers

DATA = random.Random(0).randbytes(200_000)
RANGES = [(0, None), (0, 1), (7, 7), (9, 3), (10, 70_000), (199_990, None), (199_990, 300_000), (200_000, 200_010)]
RANGES += [(-1, None), (-70_000, None), (-262_144, None)]


@pytest.fixture(params=["s3", "gcs", "memory", "folder"])
def store(request, tmp_path):
    local = {"memory": f"memory://{uuid.uuid4().hex}", "folder": tmp_path / "store"}
    return open_store(local.get(request.param) or request.getfixturevalue(request.param).url)


def filled(place):
    """A store with DATA in the file `data`."""
    store = open_store(place.url)
    if place.url.startswith("http"):
        (place.folder / "data").write_bytes(DATA)
    else:
        store.write("data", DATA)
    place.proxy.set()
    return store


def check_reads(store):
    for start, end in RANGES:
        assert store.read("data", start, end) == DATA[start:end], (start, end)
    spans = [("data", start, start + 999) for start in range(0, 200_000, 20_000)]
    assert store.read_ranges(spans) == [DATA[start:end] for _, start, end in spans]
    assert store.stat("data")[:2] == ("data", len(DATA))
    assert abs(store.stat("data").modified - time.time()) < 600
    with pytest.raises(FileNotFoundError) as missing:
        store.read_ranges([*spans, ("absent", 0, 5)])
    assert missing.value.filename == store.where("absent")
    for call in (store.read, store.stat, lambda path: store.read(path, -10)):
        with pytest.raises(FileNotFoundError):
            call("absent")


def test_reads(store):
    store.write("data", DATA)
    store.write("empty", b"")
    check_reads(store)
    assert store.read("empty") == store.read("empty", -10) == store.read("empty", 0, 10) == b""


@pytest.mark.parametrize("ranges", [True, False])
def test_reads_from_web_servers(tmp_path, ranges):
    pytest.importorskip("aiohttp")
    for name, data in {"data": DATA, "empty": b"", "a b#c?d%20é": b"odd"}.items():
        (tmp_path / name).write_bytes(data)
    with servers.web_server(tmp_path, ranges=ranges) as url:
        store = open_store(url)
        check_reads(store)
        assert (store.read("empty", -10), store.stat("empty").size, store.read("a b#c?d%20é")) == (b"", 0, b"odd")
        with pytest.raises(fc.UsageError, match="can only be read"):
            store.write("new", b"")
        with pytest.raises(fc.UsageError, match="cannot be listed"):
            store.entries()


def test_listing_copying_and_removing(store):
    assert store.entries() == store.entries("a", recursive=True) == []
    for path in ("a/1", "a/b/2", "ab", "c [x]*/é +%41", "c x/3"):
        store.write(path, path.encode())
    assert [(e.name, e.is_folder) for e in store.entries()] == [("a", 1), ("ab", 0), ("c [x]*", 1), ("c x", 1)]
    assert [(e.name, e.size) for e in store.entries("a", recursive=True)] == [("1", 3), ("b/2", 5)]
    assert store.stat("a").is_folder
    assert (store.names("a"), store.names("", "c "), store.names("a", "x")) == (["1", "b"], ["c [x]*", "c x"], [])
    assert store.entries("a")[0].change_token == store.stat("a/1").change_token
    assert store.read("c [x]*/é +%41").decode() == "c [x]*/é +%41"
    before = store.stat("ab").change_token
    store.copy("a/b/2", "ab")
    assert store.read("ab") == b"a/b/2"
    assert store.stat("ab").change_token != before
    store.remove(["a", "absent", "c [x]*"])
    assert [e.name for e in store.entries(recursive=True)] == ["ab", "c x/3"]


def test_publish(store, tmp_path):
    files = {"zarr.json": b"{}", "x/c/0": DATA * 50, "y/c/0": b""}
    staged = Path(store.stage("shards/1", str(tmp_path / "scratch")))
    for name, data in files.items():
        (staged / name).parent.mkdir(parents=True, exist_ok=True)
        (staged / name).write_bytes(data)
    store.publish(str(staged), "shards/1")
    assert {e.name: store.read(f"shards/1/{e.name}") for e in store.entries("shards/1", recursive=True)} == files
    assert not staged.exists()


def test_a_file_keeps_whatever_it_ends_with(store, tmp_path):
    """Most files end with a checksum, and so with any byte. Uploads to GCS are MIME messages, which have lines."""
    ends = [b"\r", b"\n", b"\r\n", b"\n\r", b"\r\r", b"\n--", b"\0"]
    staged = Path(store.stage("staged", str(tmp_path)))
    for number, end in enumerate(ends):
        store.write(f"written/{number}", end + b"data" + end)
        (staged / str(number)).write_bytes(end + b"data" + end)
    store.publish(str(staged), "staged")
    for folder in ("written", "staged"):
        assert [store.read(f"{folder}/{number}") for number in range(len(ends))] == [e + b"data" + e for e in ends]


def test_a_large_upload_takes_little_memory_and_repeats_only_failed_parts(s3, tmp_path):
    store, data = filled(s3), DATA * 500
    staged = Path(store.stage("shard", str(tmp_path)))
    (staged / "big").write_bytes(data)
    s3.proxy.set(busy=0.3, drop=0.1, only="partNumber", limit=4)
    tracemalloc.start()
    store.publish(str(staged), "shard")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    requests = s3.proxy.requests()
    assert peak < len(data) / 3
    assert any(r.fault for r in requests)
    assert sum(r.sent for r in requests if not r.fault) < len(data) * 1.01
    body = servers.s3_client(s3.direct).get_object(Bucket="bucket", Key=store.where("shard/big")[12:])["Body"]
    assert hashlib.md5(body.read()).digest() == hashlib.md5(data).digest()


def test_an_upload_outlives_the_loss_of_its_last_reply(s3, tmp_path):
    store = filled(s3)
    staged = Path(store.stage("shard", str(tmp_path)))
    (staged / "big").write_bytes(DATA * 90)
    s3.proxy.set(drop=1, only=f"POST /{store.url[5:]}/shard/big?uploadId", limit=1)
    store.publish(str(staged), "shard")
    assert [r.fault for r in s3.proxy.requests() if r.fault] == ["drop"]
    assert store.read("shard/big") == DATA * 90


def test_another_nodes_files_appear_at_once(s3):
    store = filled(s3)
    assert len(store.entries()) == 1
    client = servers.s3_client(s3.direct)
    for name in ("new", "marker/"):
        client.put_object(Bucket="bucket", Key=store.where(name)[12:], Body=b"")
    assert [e.name for e in store.entries(recursive=True)] == ["data", "new"]


def test_a_listing_has_many_pages_and_stays_in_its_folder(s3):
    store, names = filled(s3), [f"{number:04}" for number in range(1001)]
    assert store.entries("empty") == []
    assert [r.target.count(f"prefix={s3.url[12:]}%2Fempty%2F") for r in s3.proxy.requests()] == [1]
    client = servers.s3_client(s3.direct)
    for name in names:
        client.put_object(Bucket="bucket", Key=store.where(f"many/{name}")[12:], Body=b"")
    assert [e.name for e in store.entries("many")] == names


@pytest.mark.parametrize("kind", ["s3", "gcs", "web"])
def test_a_read_is_one_request(request, kind):
    place = request.getfixturevalue(kind)
    filled(place)
    for span in [(-1000,), (-262_144,), (5, 10), ()]:
        open_store(place.url).read("data", *span)
        assert [r.method for r in place.proxy.requests()] == ["GET"]


@pytest.mark.parametrize("kind", ["s3", "web"])
@pytest.mark.parametrize("fault", ["busy", "throttle", "cut", "drop"])
def test_passing_faults_are_retried(request, kind, fault, short_pauses):
    place = request.getfixturevalue(kind)
    store = filled(place)
    place.proxy.set(**{fault: 0.3})
    check_reads(store)
    if kind == "s3":
        for number in range(4):
            store.write(f"more/{number}", DATA)
        assert [e.size for e in store.entries("more")] == [len(DATA)] * 4
        store.remove(["more"])
        assert place.objects() == {"data": len(DATA)}
    assert any(r.fault for r in place.proxy.requests())


@pytest.mark.parametrize("fault", ["busy", "cut"])
def test_passing_faults_of_gcs_are_retried(gcs, fault):
    store = filled(gcs)
    gcs.proxy.set(**{fault: 1}, limit=1)
    assert store.read("data", 5, 5000) == DATA[5:5000]
    assert [r.fault for r in gcs.proxy.requests()] == [fault, ""]


def test_a_timeout_is_retried(s3):
    filled(s3)
    s3.proxy.set(stall=1, limit=1)
    assert open_store(s3.url, {"config_kwargs": {"read_timeout": 0.3}}).read("data", 0, 9) == DATA[:9]
    assert s3.proxy.requests()[0].fault == "stall"


@pytest.mark.parametrize("kind", ["gcs", "web"])
def test_silence_is_retried_by_default(request, kind, monkeypatch):
    place = request.getfixturevalue(kind)
    filled(place)
    monkeypatch.setattr("featcache.storage.backends.SILENCE", 0.3)
    monkeypatch.setattr("featcache.storage.remote._shared", {})
    place.proxy.set(stall=1, limit=1)
    assert open_store(place.url).read("data", 0, 9) == DATA[:9]
    assert place.proxy.requests()[0].fault == "stall"


def test_retries_end(web, short_pauses):
    store = filled(web)
    web.proxy.set(busy=1)
    for call in (store.read, store.stat):
        with pytest.raises(fc.StorageError, match=r"Cannot read http.*/data: HTTP 503.*13 attempts"):
            call("data")
    assert len(web.proxy.requests()) == 26


def test_a_server_that_never_answered_is_given_up_sooner(s3, short_pauses):
    endpoint = f"http://127.0.0.1:{servers.free_ports(1)[0]}"
    with pytest.raises(fc.StorageError, match=rf"{endpoint}.*6 attempts.*Check the endpoint"):
        open_store(s3.url, {"endpoint_url": endpoint}).read("data")


@pytest.mark.parametrize("kind", ["s3", "gcs", "web"])
def test_a_refusal_is_not_retried(request, kind):
    place = request.getfixturevalue(kind)
    store = filled(place)
    place.proxy.set(refuse=1)
    with pytest.raises(fc.StorageError, match="access was refused"):
        store.read("data")
    assert len(place.proxy.requests()) == 1


@pytest.mark.parametrize("kind", ["s3", "gcs"])
def test_a_missing_bucket_is_named_and_never_made(request, kind):
    place = request.getfixturevalue(kind)
    store = open_store(place.url.replace("bucket", "absent"))
    for call in (store.read, store.stat, store.entries, lambda path: store.write(path, b""), store.read):
        with pytest.raises(fc.StorageError, match=r"bucket 'absent' .* does not exist"):
            call("data")
    assert {r.method for r in place.proxy.requests()} <= {"GET", "HEAD"}


def test_credentials(s3, monkeypatch, tmp_path):
    filled(s3)
    for name in [name for name in os.environ if name.startswith("AWS_") and name != "AWS_EC2_METADATA_DISABLED"]:
        monkeypatch.delenv(name)
    for name in ("AWS_SHARED_CREDENTIALS_FILE", "AWS_CONFIG_FILE", "BOTO_CONFIG"):
        monkeypatch.setenv(name, str(tmp_path / name))
    monkeypatch.setenv("AWS_ENDPOINT_URL", s3.proxy.url)
    store = open_store(s3.url)
    with pytest.raises(fc.StorageError, match=r"no credentials.*AWS_ACCESS_KEY_ID"):
        store.read("data")
    assert s3.proxy.requests() == []
    assert open_store(s3.url, {"key": servers.KEY, "secret": servers.SECRET}).read("data") == DATA
    profile = f"[default]\naws_access_key_id={servers.KEY}\naws_secret_access_key={servers.SECRET}\n"
    (tmp_path / "AWS_SHARED_CREDENTIALS_FILE").write_text(profile)
    assert store.read("data") == DATA


@pytest.mark.skipif(not servers.has_seaweedfs(), reason="moto checks no signatures; install SeaweedFS")
def test_a_wrong_secret_is_a_refusal(s3):
    with pytest.raises(fc.StorageError, match=r"refused.*SignatureDoesNotMatch"):
        open_store(s3.url, {"key": servers.KEY, "secret": "wrong"}).write("data", b"")


@pytest.mark.parametrize(
    ("url", "module", "message"),
    [
        ("s3://bucket/x", "s3fs", r'pip install "\.\[s3\]"'),
        ("gs://bucket/x", "gcsfs", r'pip install "\.\[gcs\]"'),
        ("http://127.0.0.1/x", "aiohttp", r'pip install "\.\[http\]"'),
        ("s4://bucket/x", "nothing", "unknown protocol 's4'"),
    ],
)
def test_a_missing_extra_or_protocol(monkeypatch, url, module, message):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(fc.UsageError, match=message):
        open_store(url)


def test_unknown_storage_options(s3):
    with pytest.raises(fc.UsageError, match=r"endpont.*storage_options"):
        open_store(s3.url, {"endpont": "x"}).read("data")


@pytest.mark.parametrize(
    ("url", "public"),
    [
        ("https://me:hush@host:8/a?sig=hush&b=1", "https://host:8/a"),
        ("https://hush@host/a?hush", "https://host/a"),
        ("sftp://me:hu/s@h@host/a", "sftp://host/a"),
        ("s3://KEY:12/hush+@bucket/a", "s3://bucket/a"),
        ("zip://a::ftp://me:hush@host/a.zip", "zip://a::ftp://host/a.zip"),
        ("abfs://box@account/a?sig=hush", "abfs://box@account/a"),
        *[(url, url) for url in ("http://host:80/a@b", "s3://bucket/a:b@c/?.bin", "http://[::1]:80/a@b", "a/b?c=d")],
    ],
)
def test_public_url(url, public):
    assert public_url(url) == public


@pytest.mark.parametrize("fault", ["refuse", "busy", "drop", "missing"])
def test_no_secret_is_shown(web, s3, fault, short_pauses, caplog):
    caplog.set_level(logging.DEBUG, "featcache")
    word = "hush" + "hush"
    stores = [
        open_store(web.url.replace("//", f"//me:{word}@") + f"?signature={word}"),
        open_store(web.url, {"headers": {"Authorization": f"Bearer {word}"}}),
    ]
    if fault == "refuse":
        stores.append(open_store(s3.url, {"key": word, "secret": word * 2, "token": word * 3}))
    for place in (web, s3):
        place.proxy.set(**{fault: 1})
    for store in stores:
        with pytest.raises((fc.StorageError, FileNotFoundError)) as caught:
            store.read("data")
        assert caught.value.__context__ is caught.value.__cause__ is None
        shown = "".join(traceback.format_exception(caught.type, caught.value, caught.tb))
        assert word not in f"{shown} {store.url} {store!r} {caplog.text}"
    assert web.proxy.requests()[0].target.endswith(f"/data?signature={word}")


def test_keys_in_an_s3_url_are_refused_unseen(s3):
    with pytest.raises(fc.UsageError, match=r"^Write s3://bucket/x as s3://BUCKET/FOLDER"):
        open_store("s3://KEY:hush/hush@bucket/x")


def read_and_collect(store):
    assert store.read("data") == DATA
    gc.collect()


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("kind", ["s3", "gcs", "web"])
def test_threads_forks_and_pickles(request, kind):
    store = filled(request.getfixturevalue(kind))
    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(lambda start: store.read("data", start), range(8))) == [DATA[n:] for n in range(8)]
    child = multiprocessing.get_context("fork").Process(target=read_and_collect, args=(store,))
    child.start()
    child.join()
    assert child.exitcode == 0
    assert store.read("data") == pickle.loads(pickle.dumps(store)).read("data") == DATA


def test_retries_leave_the_global_random_stream_alone(web):
    store = filled(web)
    web.proxy.set(busy=1, limit=1)
    state = random.getstate()
    assert store.read("data") == DATA
    assert random.getstate() == state
