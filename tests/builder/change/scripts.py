"""Projects of a few files, in two states: `«old|new»` marks each place that differs between them."""

import json
import re
import subprocess
import sys
import textwrap

from tests.project import PRELUDE

INPUTS = 6


def write(project, text, state):
    """`# FILE name` begins another file; what comes before the first is job.py."""
    text = re.sub(r"«(.*?)\|(.*?)»", lambda marked: marked[1 + state], textwrap.dedent(text), flags=re.S)
    job, *others = re.split(r"^# FILE (\S+)\n", text, flags=re.M)
    for name, content in [("job.py", PRELUDE + job), *zip(others[::2], others[1::2])]:
        path = project.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(content, "utf-8")
    (project.folder / "n.json").write_text(json.dumps(list(range(INPUTS))))


def build(project, *args, status=0, env=None):
    """A job.py with a `__main__` guard is run as a script. Returns what was said."""
    env = {"PYTHONDONTWRITEBYTECODE": "1", **(env or {})}
    if "__main__" not in (project.folder / "job.py").read_text("utf-8"):
        return project.build("--inputs", "@n.json", "--workers", 1, *args, env=env, status=status).stderr
    result = subprocess.run([sys.executable, "-B", "job.py"], cwd=project.folder, capture_output=True, text=True)
    assert result.returncode == status, result.stderr
    return result.stderr


def values(project, feature="x"):
    return [sample[feature] for _, sample in project.contents()]
