"""Each file and each folder of the package stays small enough to read alone."""

from pathlib import Path

ROOT = Path(__file__).parent.parent
LINES = {path.relative_to(ROOT): len(path.read_bytes().splitlines()) for path in (ROOT / "featcache").rglob("*.py")}
FOLDERS = {path.parent for path in LINES}


def modules_in(folder):
    """With its `__init__.py`. A folder inside it has limits of its own."""
    return [path for path in LINES if path.parent == folder]


def test_every_file_is_under_400_lines():
    assert LINES
    assert not {str(path): lines for path, lines in LINES.items() if lines >= 400}


def test_no_folder_has_more_than_2000_lines():
    sizes = {str(folder): sum(LINES[path] for path in modules_in(folder)) for folder in FOLDERS}
    assert not {folder: lines for folder, lines in sizes.items() if lines > 2000}


def test_no_folder_has_more_than_14_modules():
    counts = {str(folder): len(modules_in(folder)) for folder in FOLDERS}
    assert not {folder: count for folder, count in counts.items() if count > 14}
