"""Recipes read remote files themselves, and do so as the core does: with retries, and showing no secret."""

import gzip
import io
import json
import pickle

import numpy as np
import pytest

import featcache as fc
from featcache.recipes.audio import Audio
from featcache.recipes.files import Files
from featcache.recipes.nuplan import NuPlanCache
from tests.storage import servers

SECRET = "hunter2hunter2"


def npy(number):
    file = io.BytesIO()
    np.save(file, np.arange(number))
    return file.getvalue()


def faults(place):
    return [request.fault for request in place.proxy.requests() if request.fault]


@pytest.fixture
def long_sound(web):
    """The URL of a WAV file that takes several requests."""
    soundfile = pytest.importorskip("soundfile")
    sound = np.random.default_rng(0).integers(-3000, 3000, 16_000 * 140, np.int16)
    soundfile.write(web.folder / "long.wav", sound, 16_000)
    return f"{web.url}/long.wav"


def fbank(path):
    job = Audio()
    job.setup()
    return job.compute(job.samples(path).data)["fbank"]


@pytest.mark.parametrize("fault", ["busy", "cut"])
def test_a_read_is_repeated(web, fault):
    (web.folder / "a.npy").write_bytes(npy(5))
    web.proxy.set(**{fault: 1}, limit=2)
    assert Files().compute(f"{web.url}/a.npy")["data"].tolist() == [0, 1, 2, 3, 4]
    assert faults(web) == [fault] * 2


def test_a_manifest_is_read_through_faults(web):
    pytest.importorskip("soundfile")
    cuts = [{"id": f"c{n}", "type": "PaddingCut", "duration": 1, "sampling_rate": 16_000} for n in range(3)]
    (web.folder / "cuts.jsonl.gz").write_bytes(gzip.compress("\n".join(map(json.dumps, cuts)).encode("utf-16")))
    job = Audio()
    job.setup()
    web.proxy.set(busy=1, limit=2)
    assert [sample.key for sample in job.samples(f"{web.url}/cuts.jsonl.gz")] == ["c0", "c1", "c2"]
    assert faults(web) == ["busy"] * 2


def test_a_large_file_is_read_in_blocks_through_faults(web, long_sound):
    web.proxy.set(busy=0.3)
    np.testing.assert_array_equal(fbank(long_sound), fbank(str(web.folder / "long.wav")))
    requests = web.proxy.requests()
    assert any(request.fault for request in requests)
    assert max(request.received for request in requests) < (web.folder / "long.wav").stat().st_size


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")  # from libsndfile's callback
def test_a_file_that_changes_under_a_read_is_no_shorter_sound(web, long_sound):
    from featcache.recipes.audio.cuts import open_sound

    with pytest.raises(fc.StorageError, match="changed while it was being read"), open_sound(long_sound) as sound:
        with open(web.folder / "long.wav", "ab") as file:
            file.write(b"more")
        sound.read()


def test_a_refusal_shows_no_secret(web):
    (web.folder / "a.npy").write_bytes(npy(5))
    web.proxy.set(refuse=1)
    url = f"{web.url}/a.npy".replace("://", f"://me:{SECRET}@")
    for read in (Files().expand, Files().compute):
        with pytest.raises(fc.StorageError, match=r"a\.npy: access was refused") as caught:
            read(url)
        assert SECRET not in str(caught.getrepr(style="native"))


def test_a_listing_is_repeated_and_a_folder_that_is_gone_is_not_empty(s3):
    s3.fs().pipe(f"{s3.url}/log/unknown/{0:016x}/goal.gz", gzip.compress(pickle.dumps(7)))
    s3.proxy.set(busy=1, limit=2)
    assert [sample.key for sample in NuPlanCache().samples(f"{s3.url}/log")] == ["0" * 16]
    assert faults(s3) == ["busy"] * 2
    with pytest.raises(FileNotFoundError):
        list(NuPlanCache().samples(f"{s3.url}/gone"))


def test_a_build_reads_with_its_own_options_and_stores_none_of_them(s3, cli, tmp_path, monkeypatch):
    s3.fs().pipe({f"{s3.url}/deep/{name}.npy": npy(3) for name in ("good", "forbidden")})
    monkeypatch.setenv("AWS_ENDPOINT_URL", "http://127.0.0.1:9")
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "another")
    options = {"endpoint_url": s3.proxy.url, "key": servers.KEY, "secret": servers.SECRET}
    # The refusal repeats the request's key.
    s3.proxy.set(refuse=1, only=f"GET /{s3.url.removeprefix('s3://')}/deep/forbidden.npy")
    url = s3.url.replace("s3://", "s3a://")
    report = fc.build("files", tmp_path, inputs=url, storage_options=options, workers=1, max_failures=1)
    assert report.failures == 1
    assert fc.open(tmp_path).key(0) == "good.npy"  # as release 1 names it under this spelling of the protocol
    failure = cli("info", tmp_path, "--failures").stdout
    assert "access was refused" in failure and "***" in failure and servers.KEY not in failure
