"""The arguments of the commands that run a job: `build`, `plan`, `check` and `compare`."""

from __future__ import annotations

import dataclasses
import inspect
import re
from typing import TYPE_CHECKING, Any

import click

from featcache.cli.options import Command, max_failures, storage_options
from featcache.errors import UsageError

if TYPE_CHECKING:
    from featcache.builder.options import Options
    from featcache.job.api import Job

_MANY = ("--inputs", "--rows", "--set")
# These files cannot be lists of inputs, so `--inputs @FILE` is taken for `--rows FILE`.
_ONLY_ROWS = re.compile(r"@.+\.(parquet|tar|tgz|tar\.\w+|zip)", re.IGNORECASE)
inputs_option = click.option(
    "--inputs",
    metavar="GLOB|DIR|@LIST ...",
    multiple=True,
    help="Files, folders, globs, URLs, lists as @FILE, or - for standard input.",
)
set_option = click.option("--set", "settings", metavar="NAME=VALUE ...", multiple=True, help="The job's settings.")
_OPTIONS = [
    click.argument("job"),
    inputs_option,
    click.option(
        "--rows",
        metavar="FILE|GLOB|CACHE ...",
        multiple=True,
        help="JSON Lines, CSV, Parquet, tar or zip files, a cache, or a dataset FILE.py:NAME. Each row is an input.",
    ),
    click.option("--key", metavar="COLUMN", help="The column of --rows that holds the keys.  [default: FILE/ROW]"),
    click.option(
        "--root", metavar="DIR", help="Name the inputs relative to this folder.  [default: their common parent]"
    ),
    set_option,
    click.option("--batch-size", type=int, metavar="N", help="Give a plain function lists of up to N inputs."),
    click.option(
        "--workers",
        "--threads-per-node",
        type=int,
        metavar="N",
        help="At most this many worker processes. 0 runs the job in this process, where breakpoint() works.  "
        "[default: the usable cores]",
    ),
    click.option(
        "--max-memory",
        metavar="40G|80%",
        help="A cap for all of this node's processes together.  [default: 85% of what is usable]",
    ),
    click.option(
        "--node-rank",
        type=int,
        metavar="R",
        help="This node's number, from 0.  [default: NODE_RANK, or the launcher's]",
    ),
    click.option(
        "--num-nodes", type=int, metavar="N", help="The number of nodes.  [default: NUM_NODES, or the launcher's]"
    ),
    click.option(
        "--elastic",
        is_flag=True,
        help="Share the work with all nodes that run this command, until the cache is indexed.",
    ),
    click.option(
        "--timeout", type=float, metavar="SECONDS", help="Replace a worker that spends longer than this on one sample."
    ),
    click.option("--limit", type=int, metavar="N", help="Build only the first N samples. A later build keeps them."),
    max_failures,
    click.option(
        "--keep", is_flag=True, help="Keep the stored results, although the job or the inputs' times changed."
    ),
    click.option("--rebuild", is_flag=True, help="Compute results again where the job or the inputs' times changed."),
    click.option(
        "--redo",
        metavar="[FEATURE=]LABEL",
        multiple=True,
        help="Compute everything, or one feature, again. Each new label does so once.",
    ),
    click.option("--seed", type=int, metavar="N", help="Seed Python, numpy and torch for each sample, from its key."),
    click.option("--prune", is_flag=True, help="Drop the inputs and features that are no longer given."),
    click.option(
        "--shard-size",
        metavar="SIZE",
        default="256M",
        show_default=True,
        help="The size at which a worker ends a shard.",
    ),
    click.option(
        "--codec",
        metavar="lz4|zstd|none",
        default="lz4",
        show_default=True,
        help="The compression, used where it saves space.",
    ),
    storage_options,
]


def job_options(command: Command) -> Command:
    for option in reversed(_OPTIONS):
        command = option(command)
    return command


class JobCommand(click.Command):
    """Lets some flags take many words, as from a glob that the shell expanded. --help adds the job's settings."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        valued = {name for param in self.params if not getattr(param, "is_flag", True) for name in param.opts}
        rest: list[str] = []
        loose: list[str] = []
        many: dict[str, list[str]] = {name: [] for name in _MANY if name in valued}
        words, taking = iter(args), None
        for word in words:
            name, equals, value = word.partition("=")
            if name in many:
                taking = name
                many[name].append(value if equals else next(words, "--"))
                if many[name][-1].startswith("--"):
                    raise click.UsageError(f"{name} needs a value.", ctx)
            elif word.startswith("-") and word != "-":
                rest, taking = [*rest, word, *([next(words, "")] if word in valued else [])], None
            else:
                (many[taking] if taking in ("--inputs", "--rows") or (taking and equals) else loose).append(word)
        given = many["--inputs"] or many.get("--rows", [])
        if not loose and len(given) > 1:  # the job came last
            loose.append(given.pop())
        ctx.meta["job"] = loose[0] if loose else None
        left = super().parse_args(ctx, rest + loose)
        # These words go round click, whose time is quadratic in their number.
        ctx.params.update({param.name or "": many[param.opts[0]] for param in self.params if param.opts[0] in many})
        return left

    def format_epilog(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        from featcache.job.load import RECIPES, find_job
        from featcache.job.settings import REQUIRED, settings_of, show_kind

        formatter.write_paragraph()
        if not ctx.meta.get("job"):
            formatter.write_text(
                f"Recipes: {', '.join(RECIPES)}. `{ctx.command_path} JOB --help` lists a job's settings."
            )
            return
        job = find_job(ctx.meta["job"])
        formatter.write_text(f"{ctx.meta['job']}: {inspect.cleandoc(job.__doc__ or '')}")
        rows = []
        for name, setting in settings_of(job).items():
            default = setting.default
            if isinstance(default, (list, tuple)):
                default = ",".join(map(str, default))
            note = "required" if default is REQUIRED else f"default: {default}"
            if setting.settable:
                rows.append((name, f"{setting.help}  [{show_kind(setting.kind)}; {note}]".strip()))
        if rows:
            with formatter.section("Settings, for --set NAME=VALUE"):
                formatter.write_dl(rows)


def read_job(
    job: str,
    inputs: list[str],
    rows: list[str],
    key: str | None,
    settings: list[str],
    batch_size: int | None,
    **flags: Any,
) -> tuple[Job, Options]:
    from featcache.builder.options import Options
    from featcache.job.load import make_job

    options = Options(inputs_are_words=True, owns_process=True, needs_out=flags["out"] is not None, **flags)
    if inputs and rows:
        raise UsageError("Give --inputs or --rows, and not both.")
    if inputs and all(_ONLY_ROWS.fullmatch(word) for word in inputs):
        rows = [word[1:] for word in inputs]
    if key is not None and not rows:
        raise UsageError("--key names a column of --rows. Give the table as --rows FILE.")
    made = make_job(job, split_settings(settings), batch_size)
    return made, dataclasses.replace(options, inputs=_rows_named(rows, key) if rows else inputs or None)


def _rows_named(words: list[str], key: str | None) -> object:
    from featcache.causes import users_code
    from featcache.inputs.rows.api import GivenRows, rows
    from featcache.job.load import find_job

    if len(words) > 1 or not re.fullmatch(r".+\.py:[\w.]+", words[0]):
        return GivenRows(None, key, words)
    source = find_job(words[0])
    if isinstance(source, type) or (callable(source) and not hasattr(source, "__getitem__")):
        with users_code(f"{words[0]} failed."):
            source = source()
    return source if isinstance(source, GivenRows) and key is None else rows(source, key)


def split_settings(settings: list[str]) -> dict[str, str]:
    if loose := [word for word in settings if "=" not in word]:
        raise UsageError(f"--set takes NAME=VALUE, with no spaces round the =; got {loose[0]!r}.")
    return dict(word.split("=", 1) for word in settings)
