"""Reads the manual's examples, and runs them. docs/architecture.md has the rules."""

import os
import re
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
# A build then starts one worker. For a few inputs, a second one would only repeat the imports.
ONE_CORE = {"SLURM_CPUS_PER_TASK": 1, "OMP_NUM_THREADS": 1}


class Block(NamedTuple):
    marker: str  # the comment on the line above, if any
    language: str
    code: str


def blocks(page):
    pattern = r"^(?:<!-- ([^\n]*) -->\n+)?```(python|sh)\n(.*?)^```$"
    return [Block(*found) for found in re.findall(pattern, page.read_text("utf-8"), re.M | re.S)]


def unmarked_blocks(page):
    return [block for block in blocks(page) if not block.marker]


def blocks_for(test_file):
    """The blocks that the manual leaves to this file. Unpack them, so that none can be forgotten."""
    marker = f"run by {Path(test_file).relative_to(ROOT).as_posix()}"
    return [block for page in PAGES for block in blocks(page) if block.marker == marker]


def code_in(folder, block):
    """The block's code, with the absolute paths of a cluster moved into `folder`."""
    return re.sub(r"""(?<=[ "])/(data|nvme|scratch)/""", lambda found: f"{folder}{found[0]}", block.code)


def as_python(folder, block):
    code = code_in(folder, block)
    if block.language == "sh":
        code = re.sub(r"^(.*?) +# refuses.*$", r"if \1; then exit 1; fi", code, flags=re.M)
        return f"__import__('subprocess').run(['bash', '-eo', 'pipefail', '-c', {code!r}], check=True)\n"
    if name := re.match(r"# (\w+\.py)\n", code):
        return f"__import__('pathlib').Path({name[1]!r}).write_text({code!r}, 'utf-8')\n"
    return code


def run(folder, *parts, **variables):
    """Runs blocks, and strings of the test's own Python, as one script in `folder`. Returns what it printed."""
    script = "\n".join(part if isinstance(part, str) else as_python(folder, part) for part in parts)
    (folder / "examples.py").write_text(script, "utf-8")
    if not (folder / "jobs").exists():
        (folder / "jobs").symlink_to(ROOT / "jobs")
    env = {**os.environ, **{name: str(value) for name, value in variables.items()}}
    env["PATH"] = os.pathsep.join([str(folder / "bin"), str(Path(sys.executable).parent), env["PATH"]])
    env["PYTHONPATH"] = os.pathsep.join(filter(None, [str(ROOT / "tests/startup"), env.get("PYTHONPATH")]))
    result = subprocess.run([sys.executable, "examples.py"], cwd=folder, env=env, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def stand_in(folder, name, script):
    """A shell script that the examples in `folder` get in place of the program `name`."""
    program = folder / "bin" / name
    program.parent.mkdir(exist_ok=True)
    program.write_text(f"#!/usr/bin/env bash\nset -eu\n{script}\n")
    program.chmod(0o755)
