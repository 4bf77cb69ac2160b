"""The command line: arguments in, text out. Each command imports what it needs when it runs, so `--help` is quick."""

from __future__ import annotations

import os
import signal
import sys
import warnings
from types import FrameType
from typing import NoReturn

import click

from featcache.cli.build import build, index
from featcache.cli.check import check
from featcache.cli.compare import compare
from featcache.cli.copy import copy
from featcache.cli.export import export
from featcache.cli.info import info
from featcache.cli.plan import plan
from featcache.cli.show import show
from featcache.cli.upkeep import clean, verify
from featcache.environment import start_as_a_worker_would
from featcache.errors import Error, UsageError


@click.group(
    commands=[build, plan, check, compare, index, info, show, verify, clean, copy, export],
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120},
)
@click.version_option(package_name="featcache")
def featcache() -> None:
    """Compute a dataset's training features once, on any number of machines, and serve them to PyTorch."""


def _terminate(number: int, _: FrameType | None) -> NoReturn:
    sys.exit(128 + number)


def _word_own_warnings_plainly() -> None:
    """A line of featcache's source tells a user nothing. A job's warnings keep theirs."""
    usual = warnings.formatwarning
    own = os.path.dirname(os.path.dirname(__file__)) + os.sep

    def word(
        message: Warning | str, category: type[Warning], filename: str, lineno: int, line: str | None = None
    ) -> str:
        is_ours = category is UserWarning and filename.startswith(own)
        return f"Warning: {message}\n" if is_ours else usual(message, category, filename, lineno, line)

    warnings.formatwarning = word


def main() -> NoReturn:
    start_as_a_worker_would()
    _word_own_warnings_plainly()
    signal.signal(signal.SIGTERM, _terminate)
    for stream in (sys.stdout, sys.stderr):
        if hasattr(stream, "reconfigure"):
            stream.reconfigure(errors="backslashreplace")
    try:
        sys.exit(featcache.main(prog_name="featcache", standalone_mode=False) or 0)
    except click.ClickException as error:
        error.show()
        sys.exit(error.exit_code)
    except Error as error:
        click.echo(f"Error: {error}", err=True)
        sys.exit(2 if isinstance(error, UsageError) else 1)
    except (click.Abort, KeyboardInterrupt):
        sys.exit(128 + signal.SIGINT)
