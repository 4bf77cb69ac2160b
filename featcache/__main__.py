import sys
from typing import NoReturn

from featcache.environment import JOB_COMMANDS, WORKERS_MODULES, command, preload, start_as_a_worker_would


def _sure_to_need() -> list[str]:
    if {"-h", "--help"} & set(sys.argv):
        return []
    if command() in JOB_COMMANDS:  # not pyarrow, which the workers would inherit
        return [*WORKERS_MODULES, "featcache.builder.build"]
    if command() in ("index", "info", "show", "verify", "clean", "export"):
        return ["numcodecs", "pyarrow.compute", "featcache.format.manifest"]
    return []


def main() -> NoReturn:
    start_as_a_worker_would()  # before the commands are imported, which a new interpreter would do again
    if command():
        preload("featcache.cli", *_sure_to_need())
    from featcache import cli

    cli.main()


if __name__ == "__main__":
    main()
