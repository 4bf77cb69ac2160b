import contextlib
import shutil
import tempfile
import uuid
from pathlib import Path
from typing import NamedTuple

import pytest

import featcache as fc
from tests.storage import jobs, servers
from tests.storage.proxy import Proxy


class Place(NamedTuple):
    """An empty folder on a server, reached through a proxy."""

    url: str
    proxy: Proxy
    direct: str = ""  # the server's own URL
    folder: Path = Path()  # where a web server's files lie

    def fs(self):
        """fsspec's own client of the server, past the proxy."""
        # A forked child closes the instances that fsspec has cached, and the parent's connections hang ever after.
        options = {"endpoint_url": self.direct, "use_listings_cache": False, "skip_instance_cache": True}
        if self.url.startswith("s3"):
            import s3fs

            return s3fs.S3FileSystem(key=servers.KEY, secret=servers.SECRET, **options)
        from gcsfs.core import GCSFileSystem

        return GCSFileSystem(token="anon", **options)

    def put(self, folder):
        if self.url.startswith("http"):
            shutil.copytree(folder, self.folder, dirs_exist_ok=True)
        else:
            files = [path for path in folder.rglob("*") if path.is_file()]
            self.fs().pipe({f"{self.url}/{path.relative_to(folder).as_posix()}": path.read_bytes() for path in files})

    def objects(self):
        """An S3 folder's names and sizes, as botocore lists them."""
        prefix = self.url.split("/", 3)[3] + "/"
        pages = servers.s3_client(self.direct).get_paginator("list_objects_v2").paginate(Bucket="bucket", Prefix=prefix)
        return {item["Key"][len(prefix) :]: item["Size"] for page in pages for item in page.get("Contents", [])}


@contextlib.contextmanager
def proxied(server, folder, **options):
    with server(folder) as url, contextlib.closing(Proxy(url, **options)) as proxy:
        yield url, proxy, folder


@pytest.fixture(scope="session")
def s3_proxy(s3_endpoint):
    with contextlib.closing(Proxy(s3_endpoint)) as proxy:
        yield proxy


@pytest.fixture(scope="session")
def gcs_server(tmp_path_factory):
    pytest.importorskip("gcp_storage_emulator")
    # The emulator queues five connections, and the next wait a second or more.
    with proxied(servers.gcs_server, tmp_path_factory.mktemp("gcs"), connections=4) as running:
        yield running


@pytest.fixture(scope="session")
def web_server(tmp_path_factory):
    pytest.importorskip("aiohttp")
    with proxied(servers.web_server, tmp_path_factory.mktemp("web")) as running:
        yield running


@pytest.fixture(scope="session")
def built(tmp_path_factory):
    """A local cache of `jobs.Numbers`, in several shards. No test changes it."""
    folder = tmp_path_factory.mktemp("built")
    fc.build(jobs.Numbers(), folder, workers=1, shard_size="40K")
    return folder


@pytest.fixture(autouse=True)
def own_temporary_folder(tmp_path_factory, monkeypatch):
    folder = tmp_path_factory.mktemp("temporary")
    monkeypatch.setenv("TMPDIR", str(folder))
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    return folder


@pytest.fixture
def s3(s3_endpoint, s3_proxy, monkeypatch):
    s3_proxy.set()
    for name, value in servers.s3_variables(s3_proxy.url).items():
        monkeypatch.setenv(name, value)
    return Place(f"s3://bucket/{uuid.uuid4().hex}", s3_proxy, s3_endpoint)


@pytest.fixture
def gcs(gcs_server, monkeypatch):
    direct, proxy, _ = gcs_server
    proxy.set()
    monkeypatch.setenv("STORAGE_EMULATOR_HOST", proxy.url)
    return Place(f"gs://bucket/{uuid.uuid4().hex}", proxy, direct)


@pytest.fixture
def web(web_server):
    direct, proxy, root = web_server
    proxy.set()
    folder = root / uuid.uuid4().hex
    folder.mkdir()
    return Place(f"{proxy.url}/{folder.name}", proxy, direct, folder)


@pytest.fixture
def short_pauses(monkeypatch):
    """For tests that wait until the retries run out."""
    monkeypatch.setattr("featcache.storage.retry.LONGEST_PAUSE", 0.001)
