"""Buckets that are mounted as folders. Their refusals are imitated here, since a test may have no right to mount."""

import errno
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import featcache as fc
from featcache.storage import mounts, open_store

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux has such mounts")

REFUSING = """
import errno, sys

def refuse(event, arguments):
    if event not in ("os.rename", "os.link", "open") or "/cache/" not in str(arguments[0]):
        return
    if event == "os.link" or (event == "os.rename" and not RENAMES_FILES):
        raise OSError(errno.ENOSYS, "Function not implemented")
    if event == "os.rename" and os.path.isdir(arguments[0]):
        raise OSError(errno.EMFILE, "Too many open files")
    if event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR) and not arguments[2] & os.O_TRUNC:
        if not RENAMES_FILES:
            raise OSError(errno.EPERM, "Operation not permitted")

sys.addaudithook(refuse)

def job(number):
    return {"x": np.arange(number)}
"""


@pytest.mark.parametrize("renames_files", [True, False], ids=["gcsfuse", "mountpoint-s3"])
def test_a_build_and_its_update(project, renames_files):
    project.write(REFUSING.replace("RENAMES_FILES", str(renames_files)))
    for count in (3, 5):
        (project.folder / "inputs.json").write_text(str(list(range(count))))
        project.build("--inputs", "@inputs.json", "--workers", 1)
        assert [sample["x"] for _, sample in project.contents()] == [list(range(n)) for n in range(count)]
    assert not list(project.cache.rglob(".tmp-*"))


@pytest.fixture
def bucket(tmp_path, monkeypatch):
    """A store in a folder that the table of mounts gives as mountpoint-s3's."""
    point = str(tmp_path.resolve() / "a bucket").replace(" ", "\\040")
    (tmp_path / "table").write_text(
        f"1 0 8:1 / / rw - ext4 /dev/sda rw\n2 1 0:44 / {point} rw shared:1 - fuse mountpoint-s3 rw\n"
    )
    monkeypatch.setattr(mounts, "_TABLE", tmp_path / "table")
    monkeypatch.setattr(mounts, "PATIENCE", 0.05)
    return open_store(tmp_path / "a bucket" / "cache")


def refusing(number, times=10**9, then=None):
    left = iter(range(times))

    def call(*args, **options):
        if next(left, None) is not None:
            raise OSError(number, os.strerror(number))
        return then(*args, **options)

    return call


def test_a_bucket_gets_shards_from_the_local_disk(bucket, tmp_path):
    assert open_store(tmp_path / "a bucket 2").stage("shards/s", "").startswith(str(tmp_path / "a bucket 2"))
    staged = Path(bucket.stage("shards/s", str(tmp_path / "scratch")))
    assert staged.parent == tmp_path / "scratch"
    (staged / "x").mkdir()
    (staged / "x" / "c.0").write_bytes(b"data")
    bucket.publish(str(staged), "shards/s")
    assert bucket.read("shards/s/x/c.0") == b"data" and not staged.exists()


def test_a_missing_flag_is_named(bucket, monkeypatch):
    bucket.write("file", b"old")
    monkeypatch.setattr(os, "replace", refusing(errno.EEXIST))
    with pytest.raises(fc.StorageError, match="--allow-overwrite"):
        bucket.write("file", b"new")
    monkeypatch.setattr(os, "remove", refusing(errno.EPERM))
    with pytest.raises(fc.StorageError, match="--allow-delete"):
        bucket.remove(["file"])
    assert bucket.read("file") == b"old"


def test_a_file_in_use_is_waited_for_and_a_folder_goes_with_its_files(bucket, monkeypatch):
    monkeypatch.setattr(mounts, "PATIENCE", 60)
    monkeypatch.setattr(os, "replace", refusing(errno.EPERM, 2, os.replace))
    for name in "ab":
        bucket.write(f"shard/{name}/file", b"data")
    with monkeypatch.context() as patch:
        patch.setattr(os, "fstat", refusing(errno.ESTALE, 2, os.fstat))
        assert bucket.read("shard/a/file") == b"data"
    monkeypatch.setattr(os, "rmdir", refusing(errno.EPERM))
    bucket.remove(["shard"])
    assert bucket.entries(recursive=True) == []


def test_a_write_in_place_is_finished_although_its_process_is_killed(tmp_path):
    """The target is a pipe, so the write lasts until this test reads it."""
    os.mkfifo(tmp_path / "target")
    code = "import io; from featcache.storage.mounts import *; write_in_place(io.BytesIO(b'x' * 5_000_000), 'target')"
    with subprocess.Popen([sys.executable, "-c", code], cwd=tmp_path, start_new_session=True) as process:
        open(tmp_path / "target", "wb").close()  # it first looks whether the target has these bytes already
        with open(tmp_path / "target", "rb") as target:
            first = target.read(1)
            os.killpg(process.pid, signal.SIGKILL)
            process.wait()
            assert first + target.read() == b"x" * 5_000_000
