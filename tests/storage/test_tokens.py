"""Credentials that expire while a store is in use, with new ones in the credentials file."""

import os
import pickle
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

import featcache as fc
from featcache.storage import open_store

pytest.importorskip("s3fs")


class Bucket(BaseHTTPRequestHandler):
    """It takes one key at a time, and answers any other as S3 does an expired token."""

    protocol_version = "HTTP/1.1"  # which lets an upload ask before it sends

    def log_message(self, *_):
        pass

    def reply(self, status, body=b""):
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else body)

    def answer(self):
        sent = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if f"Credential={self.server.key}/" not in self.headers["Authorization"]:
            self.server.refused += 1
            return self.reply(400, b"<Error><Code>ExpiredToken</Code><Message>It has expired.</Message></Error>")
        if self.command == "PUT":
            self.server.stored[self.path] = sent
        return self.reply(200, b"data" if self.command != "PUT" else b"")

    do_GET = do_HEAD = do_PUT = answer


@pytest.fixture
def server(tmp_path, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Bucket) as server:
        server.refused, server.stored = 0, {}
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        monkeypatch.delenv("AWS_ACCESS_KEY_ID")
        monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
        monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "credentials"))
        monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "none"))
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{server.server_port}")
        yield server
        server.shutdown()


def log_in(server, key):
    profile = f"[default]\naws_access_key_id={key}\naws_secret_access_key=dummy\naws_session_token=dummy\n"
    Path(os.environ["AWS_SHARED_CREDENTIALS_FILE"]).write_text(profile)
    server.key = key


def test_every_kind_of_request_outlives_its_token(server, tmp_path):
    log_in(server, "first")
    store = open_store("s3://bucket/cache")
    other = pickle.loads(pickle.dumps(store))
    assert store.read("file") == other.read("file") == b"data"
    log_in(server, "second")
    assert store.read_ranges([("file", 0, None)] * 3) == [b"data"] * 3 and other.read("file") == b"data"
    log_in(server, "third")
    assert store.stat("file").size == 4
    log_in(server, "fourth")
    staged = store.stage("shard", str(tmp_path))
    Path(staged, "c.0").write_bytes(b"chunks")
    store.publish(staged, "shard")
    assert b"chunks" in server.stored["/bucket/cache/shard/c.0"]

    server.key, server.refused = "one that is not on disk", 0
    with pytest.raises(fc.StorageError, match=r"refused.*ExpiredToken"):
        store.read("file")
    assert server.refused == 2
