"""The public names, arguments, flags and recipe settings. A line of surface.txt is a promise, and never leaves it."""

import importlib
import importlib.util
import inspect
from pathlib import Path

from featcache.cli import featcache as commands
from featcache.job.load import RECIPES, find_job
from featcache.job.settings import REQUIRED, settings_of

ROOT = Path(__file__).parent.parent
HAS_TORCH = importlib.util.find_spec("torch") is not None
MODULES = ["featcache", "featcache.recipes.nuplan", *["featcache.torch"] * HAS_TORCH]
PROMISED = [
    line
    for line in (ROOT / "tests/surface.txt").read_text().splitlines()
    if HAS_TORCH or not line.startswith("featcache.torch")
]


def arguments(name, function):
    yield name
    for place, parameter in enumerate(inspect.signature(function).parameters.values()):
        if parameter.name != "self":
            where = "keyword" if parameter.kind in (parameter.KEYWORD_ONLY, parameter.VAR_KEYWORD) else f"at {place}"
            default = "" if parameter.default is parameter.empty else f"={parameter.default!r}"
            yield f"{name}({parameter.name}{default}) {where}"


def members(name, cls):
    if issubclass(cls, BaseException):
        yield from (f"{name} is a {base.__name__}" for base in cls.__mro__[1:-2])
        return
    # A recipe's promise is its settings, and a Dataset is made by `open`.
    if any(find_job(recipe) is cls for recipe in RECIPES):
        yield name
        return
    yield from [name] if cls.__name__ in ("Dataset", "Job") else arguments(name, cls)
    own = [base for base in cls.__mro__ if base.__module__.startswith("featcache")]
    for member, value in {member: value for base in reversed(own) for member, value in vars(base).items()}.items():
        if not member.startswith("_") or member in ("__getitem__", "__getitems__", "__iter__", "__len__"):
            yield from arguments(f"{name}.{member}", value) if inspect.isfunction(value) else [f"{name}.{member}"]


def surface():
    for module in map(importlib.import_module, MODULES):
        for name in module.__all__:
            value, name = getattr(module, name), f"{module.__name__}.{name}"
            yield from members(name, value) if inspect.isclass(value) else arguments(name, value)
    for name, command in commands.commands.items():
        yield from (f"featcache {name} {flag}" for parameter in command.params for flag in parameter.opts)
    for recipe in RECIPES:
        for name, setting in settings_of(find_job(recipe)).items():
            default = "" if setting.default is REQUIRED else f"={setting.default!r}"
            yield from [f"featcache build {recipe} --set {name}{default}"] if setting.settable else []


def test_every_promise_is_kept():
    assert not sorted(set(PROMISED) - set(surface()))


def test_all_that_is_public_is_listed_on_purpose():
    assert not sorted(set(surface()) - set(PROMISED))


def test_the_reference_names_every_flag():
    page = (ROOT / "docs/reference.md").read_text("utf-8")
    flags = {flag for command in commands.commands.values() for param in command.params for flag in param.opts}
    assert not [flag for flag in flags if flag.startswith("--") and f"`{flag}" not in page]
