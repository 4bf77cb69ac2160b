"""Where in a generator an exception was raised: before its samples, or among them."""

from __future__ import annotations

import ast
import dis
import functools
import inspect
import linecache
import sys
from itertools import takewhile
from types import CodeType, GeneratorType, TracebackType

_HANDLERS = ("PUSH_EXC_INFO", "CLEANUP_THROW")  # the instructions that they begin with


def is_from_a_loop(error: BaseException, samples: object) -> bool:
    """Whether an error that the caller caught from `samples` was raised where those are yielded."""
    if not isinstance(samples, GeneratorType) or samples.gi_code.co_name == "<genexpr>":
        return True
    step = error.__traceback__
    while step is not None and (step := step.tb_next) is not None:
        code = step.tb_frame.f_code
        if not code.co_flags & inspect.CO_GENERATOR:
            continue
        if code.co_name == "<genexpr>" or _is_from_an_iterator(step):
            return True
        loops = _loops_that_yield(code.co_filename)
        if _follows_a_loops_start(step) if loops is None else any(step.tb_lineno in loop for loop in loops):
            return True
    return False


@functools.lru_cache(16)
def _instructions(code: CodeType) -> list[dis.Instruction]:
    """A job may skip most of its inputs."""
    return list(dis.get_instructions(code))


def _is_from_an_iterator(step: TracebackType) -> bool:
    """Whether it was taking an item to yield from something like `map`. A generator's own frame tells for itself."""
    if step.tb_next and step.tb_next.tb_frame.f_code.co_flags & inspect.CO_GENERATOR:
        return False
    instructions = _instructions(step.tb_frame.f_code)
    last = [each for each in instructions if each.offset <= step.tb_lasti][-1]
    if last.opname == "FOR_ITER":
        return any(each.opname.startswith("YIELD") for each in instructions if last.offset < each.offset < last.argval)
    return last.opname in ("YIELD_FROM", "SEND")


@functools.lru_cache(16)
def _loops_that_yield(file: str) -> list[range] | None:
    """The lines of their bodies. None where there is no source, as for a notebook's cell in a worker."""
    try:
        tree = ast.parse("".join(linecache.getlines(file)))
    except (SyntaxError, ValueError):
        return None
    loops = [
        range(loop.body[0].lineno, (loop.body[-1].end_lineno or 0) + 1)
        for loop in ast.walk(tree)
        if isinstance(loop, (ast.For, ast.While))
        and any(isinstance(inner, (ast.Yield, ast.YieldFrom)) for inner in ast.walk(loop))
    ]
    return loops if tree.body else None


def _follows_a_loops_start(step: TracebackType) -> bool:
    """By the bytecode, of a loop that yields. That does not show where a loop ends, so what comes after counts too."""
    code = step.tb_frame.f_code
    instructions = _instructions(code)
    if sys.version_info >= (3, 12):  # Handlers of exceptions come last, and jump back as a loop does.
        instructions = list(takewhile(lambda each: each.opname not in _HANDLERS, instructions))
    yields = [each.offset for each in instructions if each.opname.startswith("YIELD")]
    jumps = [each for each in instructions if "JUMP" in each.opname and not each.opname.endswith("NO_INTERRUPT")]
    lines = {offset: line for offset, line in dis.findlinestarts(code) if line}
    for start in (jump.argval for jump in jumps if any(jump.argval < at < jump.offset for at in yields)):
        if (lines[max(offset for offset in lines if offset <= start)], start) < (step.tb_lineno, step.tb_lasti):
            return True
    return False
