"""The commands that messages suggest can be pasted into a shell."""

import re
import shlex
import shutil

import pytest

import featcache as fc


def suggested(message, place=0):
    return shlex.split(re.findall(r"`(featcache [^`]*)`", str(message))[place])[1:]


def test_a_path_with_a_space_and_a_quote_stays_one_word(tmp_path, cli):
    cache = tmp_path / "Zoe's first cache"
    fc.build(lambda n: {"n": n}, cache, inputs=[1], workers=0, node_rank=0, num_nodes=2)
    with pytest.raises(fc.CacheError) as unindexed:
        fc.open(cache)
    assert suggested(unindexed.value) == ["info", str(cache)]
    assert suggested(unindexed.value, 1) == ["index", str(cache)]

    fc.build(lambda n: {"n": n}, cache, inputs=[1], workers=0)
    shutil.rmtree(cache / "shards")
    with pytest.raises(fc.CorruptError) as damaged:
        fc.open(cache)[0]
    for message in damaged.value, cli("verify", cache, status=1).stderr:
        assert suggested(message) == ["verify", str(cache), "--repair"]
