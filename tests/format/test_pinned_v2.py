"""Format version 2 is a promise too. If one of these fails, mend the code and leave the cache in v2/ alone."""

import json
import shutil
from pathlib import Path

import pytest

import featcache as fc
from tests.format import doc_reader
from tests.format.samples import exact

STORED = Path(__file__).parent / "v2"
SAMPLES = {
    "log 10/10": {"steps": 30, "weight": 5.0, "name": "sample 10"},
    "log 10/11": {"steps": 33, "weight": 11, "name": "sample 11"},
    "log 20/20": {"steps": 60, "weight": 10.0, "name": "sample 20"},
    "log 20/21": {"steps": 63, "weight": 21, "name": "sample 21"},
}
TAGS = {key: {"label": "new", "n": int(key[-2:])} for key in SAMPLES}


@pytest.fixture
def cache(tmp_path):
    return Path(shutil.copytree(STORED / "cache", tmp_path / "cache"))


def check(cache):
    ds = fc.open(cache)
    assert exact(list(ds)) == exact(list(SAMPLES.values()))
    assert ds.tags.to_pylist() == [{"key": key, "input": key[4:6], **tags} for key, tags in TAGS.items()]


def test_it_opens_with_the_values_and_the_replaced_tags(cache):
    check(cache)


def test_a_reader_written_from_the_docs_reads_it(cache):
    assert json.loads((cache / "cache.json").read_text()) == {"featcache_format": 2}
    assert exact(doc_reader.read(cache)) == exact(SAMPLES)
    assert [["weight"], "numeric", "float64", [], []] in doc_reader.footer(cache)[0]["schema"]


def test_its_tag_receipts_are_as_the_docs_say(cache):
    assert doc_reader.tags(cache) == TAGS
    labels = {}
    for (facts, head), (_, rows) in map(doc_reader.receipt, (cache / "receipts").iterdir()):
        if len(head["spans"]):
            labels.setdefault(bool(facts["arrays"]), set()).update(doc_reader.texts(rows["tags"]["label"]["texts"]))
    assert labels == {True: {"old"}, False: {"new"}}


def test_its_provenance_is_as_the_docs_say(cache):
    runs = doc_reader.provenance(cache)
    assert set(runs) == {path.name[:8] for path in (cache / "receipts").iterdir()}
    first, second, third = sorted((facts for [facts] in runs.values()), key=lambda facts: facts["started"])
    places = [(run["rank"], run["num_nodes"], run["plan"], run["rebuilds"]) for run in (first, second, third)]
    assert places == [(0, 2, 1, False), (1, 2, 1, False), (0, 1, 1, False)]
    assert first["view"] == second["view"] == third["view"] and not first["outputs"]
    assert first["listing"] == second["listing"] != third["listing"]

    plan, _ = doc_reader.document(max((cache / "plans").iterdir()).read_bytes())
    assert [entry for entry, *_ in second["producers"]] == plan["producers"]
    (_, code, values, has_version, [verdict]), (_, no_code, _, name_has_version, _) = second["producers"]
    assert set(code) == {"", "Pinned.samples", "Pinned.compute", "stepped", "STEP"}
    assert (values["NODE"], values["STEP"], values["LABEL"][1][0]) == (["scalar", "1"], ["scalar", "3"], "#")
    assert (has_version, name_has_version, no_code) == (False, True, {})
    assert verdict[1:] == ["equal", ["NODE"], 2, [], []]
    assert {verdict[1] for *_, verdicts in third["producers"] for verdict in verdicts} == {"kept"}


def test_it_verifies_and_is_complete(cache, cli):
    cli("verify", cache)
    info = json.loads(cli("info", cache, "--json").stdout)
    assert (info["samples"], info["shards"], info["complete"], info["failures"]) == (4, 2, True, 0)


def test_it_indexes_again_from_its_receipts(cache, cli):
    (cache / "manifest.parquet").unlink()
    shutil.rmtree(cache / "manifests")
    assert "\nWarning" not in "\n" + cli("index", cache).stderr
    check(cache)


def test_its_job_computes_nothing_and_probes_nothing(cache, cli):
    before = sorted(cache.glob("[sr]*/*")) + sorted(cache.glob("p*/*.p*"))
    result = cli(
        "build", f"{STORED / 'job.py'}:Pinned", "--out", cache, "--workers", 1, env={"LABEL": "new", "NODE": 0}
    )
    said = result.stdout + result.stderr
    assert " 0 computed" in said and not any(word in said for word in ("computing", "Probing", "\nWarning"))
    assert sorted(cache.glob("[sr]*/*")) + sorted(cache.glob("p*/*.p*")) == before
    check(cache)
