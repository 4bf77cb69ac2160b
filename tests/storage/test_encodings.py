"""Inputs that are stored under a Content-Encoding reach the job whole."""

import contextlib
import gzip
import io
import json
import random
import re
import threading
import zlib
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote, urlparse

import numpy as np
import pyarrow as pa
import pytest

import featcache as fc
from featcache.inputs.download import fetched
from featcache.inputs.lists.list_file import read_list
from featcache.inputs.reading import open_bytes, read_bytes
from tests.storage import servers

pytest.importorskip("gcsfs")

TEXT = "".join(f"line {number}\n" for number in range(3000)).encode()
PACKED = {
    "gzip": gzip.compress(TEXT[:99]) + gzip.compress(TEXT[99:]),
    "deflate": zlib.compress(TEXT),
    "br": pa.compress(TEXT, "brotli", asbytes=True),
    "zstd": pa.compress(TEXT, "zstd", asbytes=True),
    "deflate, GZIP": gzip.compress(zlib.compress(TEXT)),
    "utf-8": TEXT,
}


class Handler(BaseHTTPRequestHandler):
    """A web server and GCS in one. Where it `unpacks` its files it ignores Range, as GCS then does."""

    def do_GET(self):
        path = unquote(urlparse(self.path).path)
        name = re.sub(r"^(.*/o)?/", "", path)
        if path.startswith("/storage/"):
            found = self.details(name) if name in self.server.files else None
            listing = {"items": list(map(self.details, self.server.files))} if path.endswith("/o") else None
            return self.send(200 if found or listing else 404, json.dumps(found or listing or {}).encode())
        encoding, data = self.server.files[name]
        if self.server.unpacks:
            return self.send(200, gzip.decompress(data))
        headers = {"Content-Encoding": encoding, "ETag": "1"} if encoding else {}
        if span := re.match(r"bytes=(\d+)-(\d*)", self.headers.get("Range", "")):
            first, last = int(span[1]), min(int(span[2] or len(data)), len(data) - 1)
            headers["Content-Range"] = f"bytes {first}-{last}/{len(data)}"
            return self.send(206, data[first : last + 1], headers)
        return self.send(200, data, headers)

    def details(self, name):
        encoding, data = self.server.files[name]
        told = {"contentEncoding": encoding} if self.server.tells else {}
        return {"kind": "storage#object", "bucket": "b", "name": name, "size": len(data), "md5Hash": "1", **told}

    def send(self, status, body, headers=()):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **dict(headers)}.items():
            self.send_header(name, str(value))
        self.end_headers()
        with contextlib.suppress(ConnectionError):
            self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def running():
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        server.url = f"http://127.0.0.1:{server.server_port}"
        yield server
        server.shutdown()


@pytest.fixture
def server(running, monkeypatch):
    running.files, running.unpacks, running.tells = {}, False, True
    monkeypatch.setenv("STORAGE_EMULATOR_HOST", running.url)
    return running


@pytest.fixture(params=["gs", "http"])
def base(request, server):
    return "gs://b" if request.param == "gs" else server.url


def copied(url, scratch):
    with fetched(url, str(scratch), None) as path:
        return Path(path).read_bytes()


@pytest.mark.parametrize("encoding", PACKED)
def test_jobs_recipes_and_lists_get_the_content(server, base, tmp_path, encoding):
    server.files["a.txt"] = encoding, PACKED[encoding]
    assert copied(f"{base}/a.txt", tmp_path) == read_bytes(f"{base}/a.txt") == TEXT
    assert read_list(f"{base}/a.txt", "a.txt", None) == TEXT.decode().splitlines()


@pytest.mark.parametrize("tells", [True, False])
def test_a_server_that_unpacks_and_ignores_ranges(server, tmp_path, monkeypatch, tells):
    monkeypatch.setattr("featcache.inputs.download._BLOCK", 2000)
    server.files["d/a.txt"] = "gzip", PACKED["gzip"]
    server.unpacks, server.tells = True, tells
    assert copied("gs://b/d/a.txt", tmp_path) == TEXT
    with fetched("gs://b/d", str(tmp_path), None) as folder:
        assert Path(folder, "a.txt").read_bytes() == TEXT


def test_a_recipe_seeks_in_a_large_file(server, base):
    data = random.Random(0).randbytes(5 << 20)
    server.files["a.wav"] = "gzip", gzip.compress(data, 0)
    with open_bytes(f"{base}/a.wav") as file:
        file.seek(-9, io.SEEK_END)
        assert file.read() == data[-9:]


def test_a_file_is_what_its_name_says(server, base, tmp_path):
    once = gzip.compress(TEXT)
    server.files = {"once.gz": ("gzip", once), "twice.gz": ("gzip", gzip.compress(once)), "never": ("gzip", TEXT)}
    assert [copied(f"{base}/{name}", tmp_path) for name in server.files] == [once, once, TEXT]


def test_a_cut_off_file_fails(server, base, tmp_path):
    server.files["a.txt"] = "gzip", PACKED["gzip"][:-200]
    with pytest.raises(fc.StorageError, match=r"a\.txt is stored with Content-Encoding: gzip, but is cut off"):
        copied(f"{base}/a.txt", tmp_path)


def size(path):
    return {"bytes": Path(path).stat().st_size}


def test_what_was_built_under_the_listed_size_is_built_again(server, tmp_path):
    """That is release 1's stamp, and a listing that does not tell the encoding gives it too."""
    server.files = {f"d/{name}": ("gzip", PACKED["gzip"]) for name in "ab"} | {"d/plain": ("", TEXT)}
    server.tells = False
    assert fc.build(size, tmp_path, inputs="gs://b/d", workers=1).computed == 3
    server.tells = True
    assert fc.build(size, tmp_path, inputs="gs://b/d", workers=1, keep=True).computed == 2
    assert list(fc.open(tmp_path)) == [{"bytes": len(TEXT)}] * 3


def test_s3_gives_a_job_the_stored_bytes_and_says_so(s3, tmp_path, caplog):
    key = s3.url.split("/", 3)[3] + "/a.txt"
    stored = gzip.compress(TEXT)
    servers.s3_client(s3.direct).put_object(Bucket="bucket", Key=key, Body=stored, ContentEncoding="gzip")
    assert read_bytes(f"{s3.url}/a.txt") == TEXT
    assert copied(f"{s3.url}/a.txt", tmp_path) == stored
    assert "a.txt is stored with Content-Encoding: gzip" in caplog.text


def test_a_tag_holds_no_login(server, tmp_path):
    array = io.BytesIO()
    np.save(array, 7)
    server.files["a.npy"] = "", array.getvalue()
    fc.build("files", tmp_path, inputs=server.url.replace("//", "//ann:hunter2@") + "/a.npy", workers=1)
    assert fc.open(tmp_path).tags["folder"].to_pylist() == [server.url.removeprefix("http://")]
