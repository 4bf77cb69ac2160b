from typing import NoReturn

from featcache.environment import start_as_a_worker_would


def main() -> NoReturn:
    start_as_a_worker_would()  # before the commands are imported, which a new interpreter would do again
    from featcache import cli

    cli.main()


if __name__ == "__main__":
    main()
