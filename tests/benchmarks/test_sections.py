"""How a benchmark's output reaches the manual, and when it does not."""

import re
import sys
import time

import pytest

from benchmarks import __main__ as runner

PAGES = runner.PAGES
OLD = "<!-- begin machine --><!-- end machine -->\n<!-- begin trial -->old<!-- end trial -->\n"
OLD_DETAILS = "<!-- begin trial details -->old<!-- end trial details -->\n"


@pytest.fixture
def pages(tmp_path, monkeypatch):
    pages = tmp_path / "first.md", tmp_path / "second.md"
    for page, text in zip(pages, (OLD, OLD_DETAILS)):
        page.write_text(text)
    monkeypatch.setattr(runner, "PAGES", pages)
    monkeypatch.setattr(runner, "machine", lambda: "a machine")
    return pages


def run(script, minutes=1):
    return runner.run([sys.executable, "-X", "utf8", "-c", f"from benchmarks.report import *\n{script}"], minutes)


def test_figures_are_recorded_with_their_date_and_without_targets(pages):
    done = run("rows = [Target('speed', 4, 6, 1.5, 2)]; comparisons(rows); targets(rows); details(); print('more')")
    assert runner.record("trial", done, quick=False) == "recorded"
    first, second = (page.read_text("utf-8") for page in pages)
    assert "| speed | 4 | 6 | 1.50× |\n" in first and "NOT MET" not in first and "more" not in first
    assert "more" in second and all(time.strftime("%Y-%m-%d") in text for text in (first, second))
    assert done.remarks == ["| speed | 4 | 6 | 1.50× | ≥ 2× | NOT MET |"]


def test_a_failing_part_loses_only_its_own_figures(pages):
    done = run("with part('bad'): 1 / 0\nwith part('good'): print('a figure')")
    assert runner.record("trial", done, quick=False) == "failed in part"
    assert "a figure" in pages[0].read_text("utf-8") and done.remarks == ["FAILED: bad"]


@pytest.mark.parametrize(
    ("ending", "minutes", "quick", "outcome"),
    [
        ("skip('no devkit')", 1, False, "skipped"),
        ("1 / 0", 1, False, "failed with status 1"),
        ("time.sleep(60)", 0.005, False, "failed: it took too long"),
        ("pass", 1, True, "checked"),
    ],
)
def test_only_a_whole_run_replaces_a_section(pages, ending, minutes, quick, outcome):
    assert runner.record("trial", run(f"print('new', flush=True); {ending}", minutes), quick) == outcome
    assert [page.read_text() for page in pages] == [OLD, OLD_DETAILS]


def test_the_manual_has_a_section_for_each_benchmark_and_no_verdicts():
    text = "".join(page.read_text("utf-8") for page in PAGES)
    for edge in ("begin", "end"):
        names = re.findall(rf"<!-- {edge} (\w+) -->", text)
        assert sorted(names) == sorted([*runner.SECTIONS, "machine"])
    assert not re.search(r"not met|\| target \|", text, re.I)
