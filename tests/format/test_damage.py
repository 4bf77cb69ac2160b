"""Damage is named, within bounded memory, and never served."""

import base64
import json
import os
import random
import shutil
import struct
import tracemalloc

import numpy as np
import pyarrow.parquet as pq
import pytest
from crc32c import crc32c
from numcodecs import Blosc

import featcache as fc
from tests.format import doc_reader
from tests.format.samples import exact

KEY, ROW = "log 20/21", 3
SCALE = int(os.environ.get("FEATCACHE_FUZZ", "1"))  # a higher number tries that many times more forgeries
WORDS = [b"null", b"true", b"-1", b"[]", b"{}", b'""', b"1e99", b"9" * 11, b"0", b"ffffffff", b"\xff\xff\xff\x7f"]


def mutations(data, count):
    """Seeded changes of a few bytes each, which keep the length."""
    rng = random.Random(len(data))
    for _ in range(count):
        changed, at = bytearray(data), rng.randrange(len(data))
        word = rng.choice([bytes([data[at] ^ 1 << rng.randrange(8)]), rng.randbytes(1), rng.choice(WORDS)])
        changed[at : at + len(word)] = word
        if (changed := bytes(changed[: len(data)])) != data:
            yield changed


def sealed(payload):
    return payload + struct.pack("<I", crc32c(payload))


def other_facts(value):
    """Copies of a JSON value, with one part of each replaced or left out."""
    yield from (other for other in (None, -1, 1 << 40, "x", [], {}) if other != value)
    for place in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        for other in other_facts(value[place]):
            changed = value.copy()
            changed[place] = other
            yield changed
        changed = value.copy()
        del changed[place]
        yield changed


def with_facts(content, facts):
    """A document's content with other facts, the first of its arrays of bytes."""
    end = 16 + struct.unpack_from("<Q", content, 8)[0]
    header, text = json.loads(content[16:end]), json.dumps(facts).encode()
    start, stop = header["facts"]["data_offsets"]
    at = 8 * sum(len(header[name]["shape"]) for name in list(header)[1 : list(header).index("facts")])
    shapes = header["__metadata__"]["shapes"]
    changed = f"{shapes[:at]}{len(text):08x}{shapes[at + 8 :]}"
    return content[: end + start].replace(shapes.encode(), changed.encode()) + text + content[end + stop :]


def forgeries(document, count):
    """Documents with sound checksums, and changes in their frames, their contents or their facts."""
    content = Blosc().decode(document[:-4])
    facts = list(other_facts(doc_reader.document(document)[0]))
    header = 16 + struct.unpack_from("<Q", content, 8)[0]
    contents = [
        *mutations(content, count // 2),
        *(content[:header] + part + content[header + 256 :] for part in mutations(content[header:][:256], count // 2)),
        *(with_facts(content, other) for other in random.Random(0).sample(facts, min(count, len(facts)))),
    ]
    yield from (sealed(head + document[24:-4]) for head in mutations(document[:24], count // 4))
    yield from (sealed(Blosc("zstd", 1, 0).encode(changed)) for changed in contents)


@pytest.fixture
def bounded():
    """numpy reports to tracemalloc, even memory that is never touched."""
    tracemalloc.start()
    yield
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 64 << 20


def everything(cache):
    ds = fc.open(cache)
    return exact([list(ds), ds.tags.to_pydict(), ds[KEY], ds.schema, ds.features])


def part_of(cache, feature):
    folder, array, _, rows, row = next(part for part in doc_reader.places(cache)[ROW] if part[1][2] == feature)
    file = doc_reader.file_of(folder, array)
    return file, file.read_bytes(), doc_reader.span(file.read_bytes(), rows, row)


def assert_named(cache, file, **options):
    ds = fc.open(cache, **options)
    for read in (lambda: ds[ROW], lambda: ds.__getitems__([0, ROW]), lambda: ds.columns([0, ROW])):
        with pytest.raises(fc.CorruptError) as error:
            read()
        assert repr(KEY) in str(error.value) and str(file) in str(error.value) and "--repair" in str(error.value)


FEATURES = pytest.mark.parametrize("feature", ["pose", "raster", "name", "points", None])


@FEATURES
def test_a_flipped_bit_in_a_chunk_costs_that_sample_alone(pinned, feature):
    file, data, span = part_of(pinned, feature)
    neighbour = exact(fc.open(pinned)[ROW + 1])
    for at in [*range(span.start, span.stop, (span.stop - span.start) // 10), span.stop - 1]:
        file.write_bytes(data[:at] + bytes([data[at] ^ 1 << at % 8]) + data[at + 1 :])
        assert_named(pinned, file)
    assert exact(fc.open(pinned)[ROW + 1]) == neighbour


@FEATURES
@pytest.mark.parametrize("fault", ["index", "last byte", "half", "empty", "zeros", "file", "shard"])
def test_a_damaged_or_missing_file_names_the_key_and_the_file(pinned, tmp_path, feature, fault):
    file, data, _ = part_of(pinned, feature)
    if fault in ("file", "shard"):
        file.unlink() if fault == "file" else shutil.rmtree(file.parent.parent)
    else:
        index = data[:-20] + bytes([data[-20] ^ 1]) + data[-19:]
        cuts = {"last byte": data[:-1], "half": data[: len(data) // 2], "empty": b""}
        file.write_bytes({"index": index, "zeros": bytes(len(data)), **cuts}[fault])
    assert_named(pinned, file, features=feature or "python")
    assert_named(pinned, file, features=feature or "python", cache_dir=tmp_path / "disk")


@FEATURES
def test_a_file_cut_under_an_open_dataset_is_named_and_can_be_restored(pinned, feature):
    file, data, span = part_of(pinned, feature)
    ds = fc.open(pinned)
    sample = exact(ds[ROW])
    file.write_bytes(data[: span.stop - 1])
    with pytest.raises(fc.CorruptError, match="is cut off"):
        ds[ROW]
    file.unlink()
    file.write_bytes(data)
    assert exact(ds[ROW]) == sample


@FEATURES
def test_a_forged_chunk_gives_a_sample_or_a_clear_error(pinned, bounded, feature):
    file, data, span = part_of(pinned, feature)
    ds, payload, refused = fc.open(pinned), data[span][:-4], 0
    with open(file, "r+b", buffering=0) as writer:
        for changed in [*mutations(payload, 250), *(head + payload[20:] for head in mutations(payload[:20], 100))]:
            writer.seek(span.start)
            writer.write(sealed(changed))
            try:
                ds[ROW]
            except fc.CorruptError:
                refused += 1
    assert refused or feature == "pose"  # any bytes are a valid array of floats


def test_a_record_cannot_turn_an_empty_array_into_a_huge_list(tmp_path, bounded):
    fc.build(lambda _: {"x": (np.zeros((10**7, 0), "i8"), "ab")}, tmp_path, inputs=[0], workers=1)
    [[(folder, array, *_)]] = doc_reader.places(tmp_path)
    data = doc_reader.file_of(folder, array).read_bytes()
    forged = data[:-24].replace(rb"\"array\"", rb"\"numbers\"").replace(rb"\"tuple\"", rb"\"list\"")
    forged = forged.replace(b'"x.0"', b'"x0"')
    assert len(forged) == len(data) - 24
    doc_reader.file_of(folder, array).write_bytes(sealed(forged) + data[-20:])
    with pytest.raises(fc.CorruptError, match="malformed record"):
        fc.open(tmp_path)[0]


def write_manifests(cache, data):
    for path in (cache / "manifest.parquet", *cache.glob("manifests/*")):
        path.write_bytes(data)


def test_a_changed_or_cut_manifest_is_never_served(pinned, bounded):
    data = (pinned / "manifest.parquet").read_bytes()
    columns = len(data) - 8 - int.from_bytes(data[-8:-4], "little")
    # The first four bytes are Parquet's magic number, which no reader needs.
    changes = [data[:4] + part + data[columns:] for part in mutations(data[4:columns], 40)]
    changes += [data[:columns] + part for part in mutations(data[columns:], 150)]
    changes += [data[:-8] + part for part in mutations(data[-8:], 30)]
    for changed in [*changes, *(data[:length] for length in (0, 3, 4, 8, columns, len(data) - 1))]:
        write_manifests(pinned, changed)
        with pytest.raises(fc.CorruptError, match=r"\.parquet is damaged.*featcache index"):
            everything(pinned)


def test_index_mends_a_damaged_manifest(pinned):
    before, data = everything(pinned), (pinned / "manifest.parquet").read_bytes()
    write_manifests(pinned, data[:10] + bytes([data[10] ^ 1]) + data[11:])
    fc.index(pinned)
    assert everything(pinned) == before


def reseal(data):
    """A manifest with the checksum of its Parquet metadata made right."""
    start, at = len(data) - 8 - int.from_bytes(data[-8:-4], "little"), data.rindex(b"crc32c:") + 7
    return data[:at] + b"%08x" % crc32c(data[start:at] + data[at + 8 :]) + data[at + 8 :]


def with_footer(data, old, new):
    """A Thrift string follows its length, here of two bytes."""
    before, after = (bytes([len(text) & 127 | 128, len(text) >> 7]) + text for text in (old, new))
    length = int.from_bytes(data[-8:-4], "little") + len(new) - len(old)
    assert before in data
    return reseal(data[:-8].replace(before, after) + struct.pack("<I", length) + b"PAR1")


@pytest.mark.filterwarnings("ignore:.*is partial")
def test_a_forged_footer_gives_samples_or_a_clear_error(pinned, bounded):
    data = (pinned / "manifest.parquet").read_bytes()
    footer, outcomes = pq.read_metadata(pinned / "manifest.parquet").metadata[b"featcache"], set()
    for forged in forgeries(base64.b64decode(footer), 80 * SCALE):
        write_manifests(pinned, with_footer(data, footer, base64.b64encode(forged)))
        try:
            ds = fc.open(pinned)
            outcomes.add("opened")
            repr(ds), ds[0], ds[-1], ds.key(0), ds.schema
        except fc.CorruptError:
            outcomes.add("refused")
    assert outcomes == {"opened", "refused"}


def test_a_manifest_of_a_newer_format_says_so(pinned):
    data = (pinned / "manifest.parquet").read_bytes()
    write_manifests(pinned, reseal(data.replace(b"featcache.format\x18\x011", b"featcache.format\x18\x012")))
    with pytest.raises(fc.CacheError, match=r"format version 2.*Upgrade featcache"):
        fc.open(pinned)


def index_anew(cache):
    (cache / "manifest.parquet").unlink(missing_ok=True)
    fc.index(cache)


def receipt_with_a_skip(cache):
    return next(path for path in cache.glob("receipts/*") if doc_reader.receipt(path)[0][0]["causes"])


@pytest.mark.parametrize(
    "find", [receipt_with_a_skip, lambda cache: max(cache.glob("plans/*"))], ids=["receipt", "plan"]
)
def test_a_changed_or_cut_receipt_or_plan_is_named(pinned, bounded, find):
    file = find(pinned)
    data = file.read_bytes()
    lengths = (head + data[8:] for head in mutations(data[:8], 10))
    for changed in [*mutations(data, 30), *lengths, *(data[:length] for length in (0, 4, 8, 100, len(data) - 1))]:
        file.write_bytes(changed)
        with pytest.raises(fc.CorruptError, match=f"{file.name} is damaged"):
            index_anew(pinned)


def test_a_forged_plan_is_refused_or_means_the_same(pinned, bounded):
    file, before, refused = max(pinned.glob("plans/*")), everything(pinned), 0
    for forged in forgeries(file.read_bytes(), 30 * SCALE):
        file.write_bytes(forged)
        try:
            fc.index(pinned)
        except fc.CorruptError as error:
            refused += file.name in str(error)
    assert refused and everything(pinned) == before


@pytest.mark.parametrize("part", [0, 1], ids=["head", "rows"])
def test_a_forged_receipt_gives_a_cache_or_a_clear_error(pinned, bounded, part):
    file, outcomes = receipt_with_a_skip(pinned), set()
    data = file.read_bytes()
    end = 8 + int.from_bytes(data[:8], "little")
    sound = data[8:end], data[end:]
    for forged in forgeries(sound[part], 20 * SCALE):
        documents = (sound[0], forged) if part else (forged, sound[1])
        file.write_bytes(struct.pack("<Q", len(documents[0])) + b"".join(documents))
        try:
            index_anew(pinned)
            outcomes.add("indexed")
            everything(pinned)
        except (fc.CorruptError, fc.BuildError):
            outcomes.add("refused")
    assert outcomes == {"indexed", "refused"}
