import json
import struct

import pytest

from featcache.format.chunks import record
from featcache.format.chunks.chunk_file import Damage

BOOL = ["bool", "bool", 0]


def framed(structure):
    header = json.dumps({"__metadata__": {"structure": json.dumps(structure), "shapes": ""}}, separators=(",", ":"))
    return struct.pack("<IIQ", 1, 0, len(header)) + header.encode() + b"\1\0\1"


def test_a_record_made_by_hand():
    assert record.decode(framed(["dict", ["a", "b"], [BOOL, ["list", [BOOL]]]])) == {"a": True, "b": [False]}


@pytest.mark.parametrize(
    "structure",
    [
        ["list", ["a"], [BOOL, BOOL]],
        ["list", [["dict", ["a"], []], BOOL]],
        ["dict", ["a"], [BOOL, BOOL]],
        ["dict", ["a", "b"], [BOOL]],
    ],
)
def test_a_structure_whose_keys_and_children_disagree_is_damage(structure):
    with pytest.raises(Damage):
        record.decode(framed(structure))
