"""What a launcher started, and the numbers in its variables."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass

from featcache.errors import UsageError


@dataclass(frozen=True)
class Launch:
    """What one launcher started: `size` processes on `nodes` machines, `local` of them on this one."""

    name: str
    rank: int
    size: int
    node: int
    nodes: int
    local: int = 1
    local_rank: int = 0  # among those, where it is known

    def around(self, inner: Launch | None) -> Launch:
        """Each process of this launch started `inner` in its turn."""
        if inner is None or inner.size == 1:
            return self
        return Launch(
            f"{self.name} and {inner.name}",
            self.rank * inner.size + inner.rank,
            self.size * inner.size,
            self.node * inner.nodes + inner.node,
            self.nodes * inner.nodes,
            self.local * inner.local,
        )


def set_variables(environ: Mapping[str, str]) -> dict[str, str]:
    """An empty variable counts as unset."""
    return {name: value.strip() for name, value in environ.items() if value.strip()}


def check_range(rank: int, rank_name: str, count: int, count_name: str) -> None:
    if not 0 <= rank < count:
        raise UsageError(
            f"{rank_name} is {rank}, which is out of range: {count_name} is {count}, so ranks go from 0 to {count - 1}."
        )


def variable(env: Mapping[str, str], *names: str) -> int | None:
    """The first of the variables that is set."""
    return next((whole(env[name], name) for name in names if name in env), None)


def whole(value: object, name: str) -> int:
    if not re.fullmatch(r"[+-]?[0-9]{1,18}", str(value).strip()):
        raise UsageError(f"{name} is {value!r}, which is not a whole number.")
    return int(str(value))


def hint(env: Mapping[str, str], *names: str) -> int | None:
    """The first of the variables that holds a rank or a count. Anything else in them is passed over."""
    return next((int(env[name]) for name in names if re.fullmatch(r"[0-9]{1,18}", env.get(name, ""))), None)
