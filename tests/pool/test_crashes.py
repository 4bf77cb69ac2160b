"""What a dead worker had computed is kept."""

import json
from collections import Counter

import pytest

import featcache as fc
from featcache.format.receipt import Entry
from featcache.worker.commit.journal import Journal, Step, find_saved, read_journal
from featcache.worker.protocol import Slot

COMMON = """
from featcache.worker.commit import journal
journal._FREE_SECONDS = float(os.environ["FREE"])

def one(number):
    if number % 100 == 99:
        os.kill(os.getpid(), signal.SIGKILL)
    if number % 100 == 7:
        raise fc.Skip("seven")
    called(number)
    return {"ragged": np.arange(number % 5), "number": number}
"""
LISTS = """
class job(fc.Job):
    batch_size = 128

    def samples(self, n):
        return [fc.Sample(str(k), k, {"odd": k % 2}) for k in range(n * 250, n * 250 + 250)]
"""
JOBS = {
    "a function": ("def job(n):\n    return fc.Sample(str(n), one(n), {'odd': n % 2})", 500),
    "samples": (LISTS + "    def compute(self, k):\n        return one(k)", 2),
    "batches": (
        LISTS
        + "    def compute_batch(self, ks):\n        return [fc.Skip('') if k % 100 == 7 else one(k) for k in ks]",
        2,
    ),
}
GOOD = [number for number in range(500) if number % 100 not in (7, 99)]


@pytest.mark.parametrize(
    ("name", "free", "most"), [("a function", 99, 1), ("samples", -99, 1.25), ("batches", 99, 1.5)]
)
def test_frequent_crashes_cost_little_work_and_few_shards(project, name, free, most):
    text, inputs = JOBS[name]
    project.write(COMMON + text)
    (project.folder / "n.json").write_text(json.dumps(list(range(inputs))))
    project.build("--inputs", "@n.json", "--workers", 1, "--max-failures", 5, env={"FREE": free})
    assert project.contents() == [(str(n), {"ragged": list(range(n % 5)), "number": n}) for n in GOOD]
    assert fc.open(project.cache).tags["odd"].to_pylist() == [number % 2 for number in GOOD]
    assert len(project.lines()) <= most * len(GOOD)
    assert len(list(project.cache.glob("shards/[!.]*"))) <= 3
    assert free < 0 or name == "batches" or not list(project.cache.glob("shards/.*"))


def test_a_stop_commits_what_dead_workers_left(project):
    project.write(COMMON + "def job(n):\n    time.sleep(600 * (n == 110 and first_time('wait')))\n    return one(n)")
    (project.folder / "n.json").write_text(json.dumps(list(range(120))))
    process = project.start("--inputs", "@n.json", "--workers", 1, env={"FREE": "99"})
    project.until((project.folder / "once-wait").exists)
    process.terminate()
    assert process.wait(60) == 143
    project.build("--inputs", "@n.json", "--max-failures", 1, env={"FREE": 99})
    assert project.calls() == Counter(str(number) for number in GOOD if number < 120)


def entry(listed):
    return Entry(0, 0, 0, 0, listed, 0, 0)


@pytest.fixture
def journal(tmp_path):
    """A commit under way, which ends in the middle of an input, and the next."""
    journal = Journal(str(tmp_path), Slot(careful=True), is_wanted=True)
    for step in [(Step.ROW, 1), (Step.CLOSED, 1), (Step.ROW, 1), None, (Step.ROW, 2), (Step.TAGS, 3)]:
        journal.note(step[0], entry(step[1]), "details") if step else journal.turn()
    return tmp_path


def test_a_journal_counts_up_to_its_last_whole_sample_with_no_gap_before(journal):
    assert find_saved(str(journal), 0, resumes_midway=False)[2:] == (1, None)
    assert find_saved(str(journal), 1, resumes_midway=False) is None
    assert find_saved(str(journal), 1, resumes_midway=True)[2:] == (0, entry(2))
    assert find_saved(str(journal), 0, resumes_midway=True)[2:] == (1, entry(2))
    data = (journal / "journal-0").read_bytes()
    found = []
    for size in range(len(data)):
        (journal / "journal-0").write_bytes(data[:size])
        saved = find_saved(str(journal), 0, resumes_midway=True)
        found.append(saved and saved[2:])
    assert list(dict.fromkeys(found)) == [None, (0, entry(1)), (1, None), (1, entry(1))]


def test_a_damaged_journal_is_refused(journal):
    path, end = find_saved(str(journal), 0, resumes_midway=True).files[0]
    data = (journal / "journal-0").read_bytes()
    assert len(list(read_journal(path, end))) == 4
    for at in range(end):
        (journal / "journal-0").write_bytes(data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :])
        with pytest.raises(fc.StorageError, match="damaged"):
            list(read_journal(path, end))
