"""The manual's examples run, and its links lead somewhere."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.storage.conftest import s3, s3_server  # noqa: F401

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def examples(page):
    """Its blocks as the parts of one script. A Python block that begins with `# job.py` is that file."""
    blocks = re.findall(r"^(<!-- not run -->\n+)?```(python|sh)\n(.*?)^```$", page.read_text("utf-8"), re.M | re.S)
    return [as_python(language, code) for skipped, language, code in blocks if not skipped]


def as_python(language, code):
    if language == "sh":
        code = re.sub(r"^(.*?) +# refuses.*$", r"if \1; then exit 1; fi", code, flags=re.M)
        return f"__import__('subprocess').run(['bash', '-eo', 'pipefail', '-c', {code!r}], check=True)\n"
    if name := re.match(r"# (\w+\.py)\n", code):
        return f"__import__('pathlib').Path({name[1]!r}).write_text({code!r}, 'utf-8')\n"
    return code


def anchors(page):
    headings = re.findall(r"^#+ (.*)$", page.read_text("utf-8"), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.usefixtures("rare_gc")
@pytest.mark.parametrize("page", [page for page in PAGES if examples(page)], ids=lambda page: page.name)
def test_a_pages_examples_run_in_order(page, tmp_path, request, monkeypatch):
    script = "\n".join(examples(page))
    if "s3://" in script:
        request.getfixturevalue("s3")
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    (tmp_path / "jobs").symlink_to(ROOT / "jobs")
    (tmp_path / "examples.py").write_text(script, "utf-8")
    result = subprocess.run([sys.executable, "examples.py"], cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text("utf-8"), flags=re.S)
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


def test_the_readme_lists_every_page():
    readme = PAGES[0].read_text("utf-8")
    assert not [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in readme]
