"""Why something failed, in the user's terms."""

from __future__ import annotations

import os
import re
import signal
import traceback
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import NamedTuple, Optional

from featcache.errors import BuildError, Error
from featcache.storage.secrets import public_url
from featcache.units import show_some, show_text

# A recipe is a job like any other, so its frames stay in a traceback.
_STEPS = ("builder", "pool", "worker", "inputs", "job", "ledger")
_BUILDER = tuple(os.path.join(os.path.dirname(__file__), step, "") for step in _STEPS)
_PLUMBING = (__file__, "<frozen importlib")
_LINE, _TRACE = 1000, 8000  # characters


class Cause(NamedTuple):
    line: str
    trace: str = ""

    @property
    def text(self) -> str:
        return self.trace or self.line

    @property
    def kind(self) -> str:
        """Equal for causes that differ only in a name, a path or a number. An apostrophe opens no name."""
        return re.sub(r"(?<!\w)b?'[^']*'|\"[^\"]*\"|\S*[\d/]\S*", "_", self.line)


def is_builders(file: str) -> bool:
    return file.startswith((*_BUILDER, *_PLUMBING))


def is_debuggers_quit(error: BaseException) -> bool:
    """From Python 3.14 on, pdb quits a `breakpoint()` by `sys.exit`."""
    if type(error) is SystemExit:
        return any(frame.f_code.co_name == "do_quit" for frame, _ in traceback.walk_tb(error.__traceback__))
    return type(error).__name__ == "BdbQuit"


def cause_of(error: BaseException) -> Cause:
    """An `fc.Error` gives only its message. Any other exception has its traceback too, without the builder's frames."""
    summary = traceback.TracebackException.from_exception(error)
    own = [f for f in summary.stack if not is_builders(f.filename)]
    summary.stack = traceback.StackSummary.from_list(own)
    if isinstance(error, Error):
        return Cause(public_url(str(error))[:_TRACE])
    if is_debuggers_quit(error):
        return Cause("The job reached a breakpoint, and a worker process has no terminal. Pass --workers 0.")
    line = list(summary.format_exception_only())[-1 if isinstance(error, SyntaxError) else 0].strip()
    trace = "".join(summary.format()).rstrip()
    trace = trace if len(trace) <= _TRACE else f"{trace[: _TRACE // 2]}\n...\n{trace[-_TRACE // 2 :]}"
    return Cause(public_url(line.splitlines()[0])[:_LINE], public_url(trace))


@contextmanager
def users_code(failure: str) -> Iterator[None]:
    """Shows an exception in the job's own code after the words `failure`, with its traceback and without ours."""
    try:
        yield
    except Error:
        raise
    except Exception as error:
        raise BuildError(f"{failure}\n{cause_of(error).text}") from None


def add_advice_on_rows(error: TypeError, given: object) -> None:
    """For a function that met text where it expected a row."""
    if not str(error).startswith("string indices must be integers"):
        return
    first = given[0] if isinstance(given, list) and given else given
    if isinstance(given, dict):
        fix = "If it takes a list of rows, pass --batch-size N (in Python, batch_size=N)."
        error.args = (f"{error}. The job was given one row. {fix}",)
    elif isinstance(first, str) and os.path.isfile(first):
        fix = "To get the rows in a file, give it as --rows (in Python, inputs=fc.rows(path))."
        error.args = (f"{error}. The job was given a file's path. {fix}",)


def death_of(status: int) -> str:
    """How a process ended, to follow its name in a sentence. A negative status is the number of a signal."""
    if status >= 0:
        return f"exited with status {status}"
    name = next((known.name for known in signal.Signals if known == -status), f"signal {-status}")
    return f"was killed by {name}" + {"SIGKILL": " (out of memory?)", "SIGSEGV": " (a segfault)"}.get(name, "")


_BLOCK_OF_ROWS = re.compile(r".+\.(jsonl?|ndjson|[ct]sv|parquet|tar|zip)(\.\w+)?/\d+")


def file_of(name: str) -> str:
    """For an input that is a block of rows, its file. Else empty."""
    return name.rpartition("/")[0] if _BLOCK_OF_ROWS.fullmatch(name) else ""


def files_of_blocks(names: Iterable[str]) -> list[str]:
    """Nothing unless all these inputs are blocks of rows."""
    files: dict[str, None] = {}
    for name in names:
        if not (file := file_of(name)):
            return []
        files[file] = None
    return list(files)


class Failure(NamedTuple):
    input: str
    key: Optional[str]  # None where the input itself failed
    cause: Cause


@dataclass
class FailureKind:
    """Failures of one kind. `cause` is the first one's."""

    cause: Cause
    count: int = 0
    examples: list[str] = field(default_factory=list)


def label(failure: Failure) -> str:
    if failure.key is None or failure.key == failure.input:
        return failure.input
    if file := file_of(failure.input):  # the block's number is its first row's, and not the failed one's
        return failure.key if failure.key.startswith(f"{file}/") else f"{failure.key} (a row of {file})"
    if failure.key.isdecimal() and failure.input.isdecimal():  # likewise, for rows that are in no file
        return failure.key
    return f"{failure.key} (in {'the input ' * failure.input.isdigit()}{failure.input})"


def grouped(failures: Iterable[Failure]) -> list[FailureKind]:
    """The most common first."""
    groups: dict[str, FailureKind] = {}
    for failure in failures:
        group = groups.setdefault(failure.cause.kind, FailureKind(failure.cause))
        group.count += 1
        if len(group.examples) < 3:
            group.examples.append(label(failure))
    return sorted(groups.values(), key=lambda group: -group.count)


def show_trace(text: str, indent: str) -> list[str]:
    return [indent + show_text(line) for line in text.splitlines()]


def show_groups(groups: list[FailureKind], *, limit: int = 5, trace: bool = False) -> list[str]:
    lines = []
    for group in groups[:limit]:
        lines += [
            f"  {group.count:,} × {show_text(group.cause.line)}",
            f"      {show_some(group.examples, group.count)}",
        ]
        lines += show_trace(group.cause.trace, "      ") if trace and group is groups[0] else []
    return lines + ([f"  and {len(groups) - limit:,} other causes"] if len(groups) > limit else [])
