"""RemoteChunks and its disk cache, over chunk files written here by hand."""

import itertools
import multiprocessing
import os
import random
import shutil
import signal
import struct
import time
from pathlib import Path

import psutil
import pytest
from crc32c import crc32c
from hypothesis import given, settings
from hypothesis import strategies as st

import featcache as fc
from featcache.dataset.remote.chunks import RemoteChunks
from featcache.format.chunks.chunk_file import ChunkFile, Damage
from featcache.storage import open_store
from featcache.storage.copies import disk_cache

fork = multiprocessing.get_context("fork")
pytestmark = pytest.mark.filterwarnings("ignore:.*fork")


def sealed(data):
    return data + struct.pack("<I", crc32c(data))


def write_chunks(folder, files=3, rows=20, lengths=(1, 3000)):
    """Returns {(file, row): chunk}."""
    truth = {}
    for number in range(files):
        draw = random.Random(number)
        chunks = [sealed(draw.randbytes(draw.randint(*lengths))) for _ in range(rows)]
        offsets = itertools.accumulate(map(len, chunks), initial=0)
        index = b"".join(struct.pack("<QQ", offset, len(chunk)) for offset, chunk in zip(offsets, chunks))
        size = (folder / f"file{number}").write_bytes(b"".join(chunks) + sealed(index))
        truth.update({(ChunkFile(f"file{number}", size, rows), row): chunk for row, chunk in enumerate(chunks)})
    return truth


def epoch(reader, truth, seed=0, batch=16):
    order = random.Random(seed).sample(list(truth), len(truth))
    for first in range(0, len(order), batch):
        wanted = order[first : first + batch]
        assert [bytes(chunk) for chunk in reader.read_many(wanted)] == [truth[item] for item in wanted]


def disk_use(folder):
    """The greater of what `du` and `du --apparent-size` say."""
    found = [path.stat() for path in Path(folder).rglob("*")]
    return max(sum(status.st_size for status in found), sum(status.st_blocks * 512 for status in found))


def in_children(count, work):
    children = [fork.Process(target=work, args=(number,)) for number in range(count)]
    for child in children:
        child.start()
    for child in children:
        child.join()
    assert [child.exitcode for child in children] == [0] * count


@pytest.fixture
def source(tmp_path):
    (tmp_path / "source").mkdir()
    return tmp_path / "source"


@pytest.fixture
def local(tmp_path):
    return tmp_path / "local"


def test_one_request_for_each_chunk_and_one_for_neighbours(web):
    truth = write_chunks(web.folder, rows=300, lengths=(1, 50))
    reader, items = RemoteChunks(open_store(web.url), None, None), list(truth)
    reader.read_many(items[::300])
    web.proxy.set(latency=0.2)
    apart = items[::30]
    assert [bytes(chunk) for chunk in reader.read_many(apart)] == [truth[item] for item in apart]
    requests = web.proxy.requests()
    assert sorted(r.received for r in requests) == sorted(len(truth[item]) for item in apart)
    assert max(r.in_flight for r in requests) > len(apart) // 2
    web.proxy.set()
    touching = items[309:249:-1]
    assert [bytes(chunk) for chunk in reader.read_many(touching)] == [truth[item] for item in touching]
    assert len(web.proxy.requests()) == 2


@pytest.mark.parametrize("cached", [False, True])
def test_chunks_are_writable_aligned_and_apart(source, local, cached):
    truth = write_chunks(source)
    reader, wanted = RemoteChunks(open_store(source), str(local) if cached else None, None), list(truth)[:5] * 2
    for _ in range(2):
        for item, chunk in zip(wanted, reader.read_many(wanted)):
            assert bytes(chunk) == truth[item]
            assert chunk.ctypes.data % 8 == 0
            chunk[:] = 0


def test_each_index_is_fetched_once_per_machine(web, own_temporary_folder, monkeypatch):
    monkeypatch.setattr(disk_cache, "CLAIM_SECONDS", 60)
    truth = write_chunks(web.folder)
    web.proxy.set(latency=0.1)
    in_children(3, lambda seed: epoch(RemoteChunks(open_store(web.url), None, None), truth, seed, batch=60))
    tails = {f"bytes={file.index_start}-{file.size - 1}" for file, _ in truth}
    assert sorted(r.range for r in web.proxy.requests() if r.range in tails) == sorted(tails)
    (private,) = own_temporary_folder.iterdir()
    assert private.stat().st_mode & 0o777 == 0o700


@pytest.mark.parametrize("trouble", ["open to others", "a file"])
def test_without_a_private_folder_indexes_stay_in_bounded_memory(web, own_temporary_folder, monkeypatch, trouble):
    place = own_temporary_folder / f"featcache-indexes-{os.getuid()}"
    place.touch() if trouble == "a file" else place.mkdir()
    place.chmod(0o777)
    truth = write_chunks(web.folder)
    firsts = list(truth)[::20]
    for room, requests in ((1 << 20, 3), (400, 5)):
        monkeypatch.setattr("featcache.dataset.remote.chunks.INDEX_MEMORY", room)
        reader = RemoteChunks(open_store(web.url), None, None)
        epoch(reader, truth, batch=60)
        web.proxy.set()
        reader.read_many(firsts)
        assert len(web.proxy.requests()) == requests
    assert list(own_temporary_folder.rglob("*")) == [place]


def test_another_process_needs_no_request(web, local):
    truth = write_chunks(web.folder)

    def read(seed):
        reader = RemoteChunks(open_store(web.url), str(local), 1 << 20)
        epoch(reader, truth, seed)
        assert reader.read_range("file0", 5, 900) == (web.folder / "file0").read_bytes()[5:900]

    in_children(2, read)
    web.proxy.set()
    read(2)
    assert web.proxy.requests() == []
    assert len(list(local.rglob("*"))) < 10
    assert disk_use(local) < 1.2 * sum(map(len, truth.values())) + 40_000


@pytest.mark.parametrize("has_flock", [True, False])
@pytest.mark.parametrize("size", [1, 50_000, 300_000])
def test_the_size_holds_under_many_writers(source, local, monkeypatch, has_flock, size):
    monkeypatch.setattr(disk_cache, "HAS_FLOCK", has_flock)
    truth = write_chunks(source, files=8, rows=40)

    def read(seed):
        reader = RemoteChunks(open_store(source), str(local), size)
        epoch(reader, truth, seed)

    in_children(3, read)
    assert size // 4 <= disk_use(local) <= max(size, 8192)


def test_the_least_recently_used_makes_room(source, local):
    truth = write_chunks(source, files=3, lengths=(10_000, 10_000))
    old, used, new = ({item: truth[item] for item in list(truth)[first : first + 20]} for first in (0, 20, 40))
    (local / "featcache").mkdir(parents=True)
    (local / "featcache" / "notes.txt").write_text("not ours")
    epoch(RemoteChunks(open_store(source), str(local), 550_000), {**used, **old})
    for path in local.rglob("*"):
        os.utime(path, (time.time() - 3600,) * 2)
    reader = RemoteChunks(open_store(source), str(local), 550_000)
    for part in (used, new):
        epoch(reader, part)
        assert disk_use(local) <= 550_000
    shutil.rmtree(source)
    epoch(reader, {**used, **new})
    with pytest.raises(Damage, match="is missing"):
        epoch(reader, old)
    RemoteChunks(open_store(source), str(local), 300_000)
    assert disk_use(local) <= 300_000
    assert (local / "featcache" / "notes.txt").read_text() == "not ours"


def test_killed_writers_leave_a_sound_cache(source, local):
    truth = write_chunks(source, files=4, rows=50)

    def churn(started):
        reader = RemoteChunks(open_store(source), str(local), 150_000)
        started.set()
        for seed in itertools.count():
            epoch(reader, truth, seed, batch=1)

    for attempt in range(8):
        child = fork.Process(target=churn, args=(started := fork.Event(),))
        child.start()
        started.wait()
        time.sleep(0.007 * attempt)
        child.kill()
        child.join()
        assert child.exitcode == -signal.SIGKILL
        assert disk_use(local) <= 150_000
    epoch(RemoteChunks(open_store(source), str(local), 150_000), truth)


HARM = st.tuples(st.sampled_from(["flip", "zero", "cut", "remove", "swap", "shift"]), st.randoms(use_true_random=True))


@settings(max_examples=60)
@given(st.lists(HARM, min_size=1, max_size=4), st.booleans())
def test_a_damaged_copy_is_never_served_and_heals(tmp_path_factory, harms, reopen):
    # Equal lengths let a wrong offset land on another whole chunk.
    source, local = tmp_path_factory.mktemp("source"), tmp_path_factory.mktemp("local")
    truth = write_chunks(source, files=2, rows=8, lengths=(56, 56))
    reader = RemoteChunks(open_store(source), str(local), None)
    epoch(reader, truth)
    for harm, draw in harms:
        path, other = draw.choices(sorted(local.glob("*/*")), k=2)
        data = bytearray(path.read_bytes())
        at = draw.randrange(len(data) or 1)
        changed = {
            "flip": data[:at] + bytes(byte ^ 64 for byte in data[at : at + 1]) + data[at + 1 :],
            "zero": data[:at] + bytes(len(data) - at),
            "cut": data[:at],
            "swap": other.read_bytes(),
            "shift": data[16:128] + data[:16] + data[128:],
        }
        path.unlink() if harm == "remove" else path.write_bytes(changed[harm])
        for path in local.glob("*/*"):
            os.utime(path, (1, 1))
    epoch(RemoteChunks(open_store(source), str(local), None) if reopen else reader, truth, seed=1, batch=3)
    shutil.rmtree(source)
    epoch(reader, truth)


def test_the_folder_may_vanish_while_in_use(source, local):
    truth = write_chunks(source)
    reader = RemoteChunks(open_store(source), str(local), None)
    epoch(reader, dict(list(truth.items())[::2]))
    shutil.rmtree(local)
    epoch(reader, truth)
    assert disk_use(local) > 0


def test_a_disk_that_takes_no_more_costs_only_speed(source, local, caplog):
    resource = pytest.importorskip("resource")
    truth = write_chunks(source)

    def read(_):
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (9000, 9000))
        reader = RemoteChunks(open_store(source), str(local), None)
        for seed in range(2):
            epoch(reader, truth, seed)
        assert caplog.text.count("Cannot keep local copies") == 1

    in_children(1, read)


def test_a_cache_dir_that_cannot_be_made(source, local):
    local.touch()
    with pytest.raises(fc.UsageError, match="cache_dir"):
        RemoteChunks(open_store(source), str(local), None)


def test_open_files_are_bounded(source, local):
    truth = write_chunks(source, files=300, rows=1, lengths=(1, 9))
    before, reader = psutil.Process().num_fds(), RemoteChunks(open_store(source), str(local), None)
    for seed in range(2):
        epoch(reader, truth, seed, batch=300)
    assert psutil.Process().num_fds() - before <= 128


def test_a_wrong_byte_on_the_way_is_fetched_again(web, local):
    truth = write_chunks(web.folder)
    reader = RemoteChunks(open_store(web.url), str(local), None)
    for item in list(truth)[:2]:  # first in the index, then in a chunk
        web.proxy.set(flip=1, limit=1)
        assert bytes(reader.read_many([item])[0]) == truth[item]
        assert web.proxy.requests()[0].fault == "flip"


@pytest.mark.parametrize(
    ("harm", "problem"),
    [
        (lambda data: bytes([data[0] ^ 1]) + data[1:], "fails its checksum"),
        (lambda data: data[:-9] + b"x" + data[-8:], "damaged chunk index"),
        (lambda data: data[:-1], "is cut off"),
        (lambda data: data[:1], "is cut off"),
        (None, "is missing"),
    ],
)
def test_damage_at_the_source_is_named_and_not_kept(web, local, monkeypatch, harm, problem):
    monkeypatch.setattr(disk_cache, "CLAIM_SECONDS", 0.05)
    truth = write_chunks(web.folder)
    good, bad, _ = list(truth)[::20]
    path = web.folder / bad[0].path
    data = path.read_bytes()
    path.write_bytes(harm(data)) if harm else path.unlink()
    reader = RemoteChunks(open_store(web.url), str(local), None)
    with pytest.raises(Damage, match=problem) as caught:
        reader.read_many([good, bad])
    assert (caught.value.file, caught.value.row) == bad
    path.write_bytes(data)
    epoch(reader, truth, batch=60)
