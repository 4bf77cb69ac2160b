"""A reader that follows docs/format.md step by step, and imports nothing of featcache."""

import base64
import hashlib
import json
import math
import struct

import numpy as np
import pyarrow.parquet as pq
from crc32c import crc32c
from numcodecs import Blosc


def checked(data):
    assert crc32c(data[:-4]) == struct.unpack("<I", data[-4:])[0]
    return data[:-4]


def stored_type(dtype):
    return np.dtype("uint16" if dtype == "bfloat16" else dtype)


def leaf(kind, dtype, shape, data):
    array = np.frombuffer(data, stored_type(dtype)).reshape(shape).copy()
    if dtype == "bfloat16":
        array = (array.reshape(-1).astype("u4") << 16).view("f4").reshape(shape)
    return {
        "array": lambda: array,
        "scalar": lambda: array[()],
        "bytes": lambda: data,
        "str": lambda: data.decode("utf-8", "surrogatepass"),
        "bigint": lambda: int(data, 16),
    }.get(kind, array.tolist)()


def record(framed):
    items, length, header_length = struct.unpack("<IIQ", framed[:16])
    assert items == 1
    notes = json.loads(framed[16 : 16 + header_length])["__metadata__"]
    tree, data, leaves = json.loads(notes["structure"]), framed[16 + header_length : 8 + length], []

    def build(node, value_of):
        if node[0] == "dict":
            return {key: build(child, value_of) for key, child in zip(node[1], node[2])}
        if node[0] in ("list", "tuple"):
            return {"list": list, "tuple": tuple}[node[0]](build(child, value_of) for child in node[1])
        return None if node[0] == "none" else value_of(node)

    build(tree, leaves.append)
    axes = [int(notes["shapes"][at : at + 8], 16) for at in range(0, len(notes["shapes"]), 8)]
    values = {}
    for node in sorted(leaves, key=lambda node: -stored_type(node[1]).itemsize):
        kind, dtype, rank = node
        shape, axes = axes[:rank], axes[rank:]
        size = math.prod(shape) * stored_type(dtype).itemsize
        values[id(node)], data = leaf(kind, dtype, shape, data[:size]), data[size:]
    assert not data and not axes
    return build(tree, lambda node: values[id(node)])


def document(data):
    value = record(Blosc().decode(checked(data)))
    return json.loads(value["facts"]), value["columns"]


def texts(column):
    data, ends = column["utf8"].tobytes(), np.cumsum(column["lengths"]).tolist()
    return [data[start:end].decode() for start, end in zip([0, *ends], ends)]


def receipt(path):
    data = path.read_bytes()
    end = 8 + struct.unpack("<Q", data[:8])[0]
    return document(data[8:end]), document(data[end:])


def footer(cache):
    data, metadata = (cache / "manifest.parquet").read_bytes(), pq.read_metadata(cache / "manifest.parquet")
    assert metadata.metadata[b"featcache.format"] == b"1"
    sums = metadata.metadata[b"featcache.checksums"]
    parts = [data[-8 - struct.unpack("<I", data[-8:-4])[0] :].replace(sums, sums[:7] + sums[15:])]
    for group in map(metadata.row_group, range(metadata.num_row_groups)):
        for column in map(group.column, range(group.num_columns)):
            start = column.dictionary_page_offset or column.data_page_offset
            parts.append(data[start : start + column.total_compressed_size])
    assert sums == b"crc32c:" + b"".join(b"%08x" % crc32c(part) for part in parts)
    return document(base64.b64decode(metadata.metadata[b"featcache"]))


def places(cache):
    """For each sample: the folder, description, file size, rows and row of each array that holds a part of it."""
    facts, columns = footer(cache)
    found = [[] for _ in range(facts["rows"])]
    for producers, runs in zip(facts["runs"], columns["runs"]):
        rows = [(shard, first + step) for length, shard, first in runs.T.tolist() for step in range(length)]
        for parts, (shard, row) in zip(found, rows):
            count, layout, *sizes = columns["shard_table"][shard].tolist()
            folder = cache / "shards" / columns["shard_ids"][shard].tobytes().hex()
            arrays = zip(facts["layouts"][layout], sizes)
            parts += [(folder / array[0], array, size, count, row) for array, size in arrays if array[1] in producers]
    return found


def file_of(folder, array):
    return folder / ("c.0" + ".0" * len(array[5]))


def span(data, rows, row):
    offset, length = struct.unpack_from("<QQ", checked(data[-4 - 16 * rows :]), 16 * row)
    return slice(offset, offset + length)


def features(folder, array, size, rows, row):
    _, _, feature, kind, dtype, shape, (codec, _) = array
    data = file_of(folder, array).read_bytes()
    assert len(data) == size
    payload = checked(data[span(data, rows, row)])
    content = payload if codec == "none" else Blosc().decode(payload)
    return record(content) if kind == "record" else {feature: leaf(kind, dtype, shape, content)}


def read(cache):
    """Every sample by its key, in order."""
    table = pq.read_table(cache / "manifest.parquet").to_pydict()
    for key, hashed in zip(table["key"], table["__key_hash"]):
        assert hashlib.blake2b(key.encode(), digest_size=8).digest() == struct.pack("<Q", hashed)
    samples = [{name: value for part in parts for name, value in features(*part).items()} for parts in places(cache)]
    return dict(zip(table["key"], samples))


def provenance(cache):
    """Each run's facts, by the run's name. A run that wrote twice has two."""
    runs = {}
    for path in sorted((cache / "provenance").iterdir()):
        facts, _ = document(path.read_bytes())
        assert path.name.startswith(facts["run"] + "-")
        runs.setdefault(facts["run"], []).append(facts)
    return runs


def tags(cache):
    """Every sample's tags by its key, from the receipts: those of the entry whose tags were replaced most often."""
    found = []
    for path in (cache / "receipts").iterdir():
        (_, head), (_, rows) = receipt(path)
        counts = [head["entries"][entry, 8] for entry, _, count in head["spans"].tolist() for _ in range(count)]
        for row, key in enumerate(texts(rows["keys"]) if counts else ()):
            found.append((counts[row], key, {name: tag_at(column, row) for name, column in rows["tags"].items()}))
    return {key: values for _, key, values in sorted(found, key=lambda item: item[0])}


def tag_at(column, row):
    if "valid" in column and not column["valid"][row]:
        return None
    value = column["values"][row].item()
    return texts(column["texts"])[value] if "texts" in column else value
