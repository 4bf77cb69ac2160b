"""A value as a structure and a list of arrays, and back.

A structure is a nested tuple: `("dict", keys, children)`, `("list", children)`, `("tuple", children)`,
`("none",)`, or a leaf `(kind, dtype, rank)` that stands for the next array in the list.
"""

from __future__ import annotations

import dataclasses
import marshal
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, Callable, Optional

import numpy as np
from numpy.typing import NDArray

from featcache.errors import Error
from featcache.format.chunks import advice
from featcache.units import show_size

Structure = tuple[Any, ...]
Path = tuple[Any, ...]  # a feature's name, then dict keys and places in lists
Flat = tuple[Structure, list[NDArray[Any]]]
Convert = Optional[Callable[[NDArray[Any]], object]]

MAX_DEPTH = 64
MAX_NODES = 200_000
MAX_BYTES = 2000 << 20
MAX_RECORD = 2040 << 20  # with its header. Blosc, and a single read, stop at 2 GiB.

_NAMES = "bool int8 int16 int32 int64 uint8 uint16 uint32 uint64 float16 float32 float64".split()  # noqa: SIM905
DTYPES = {name: np.dtype(name) for name in _NAMES} | {"bfloat16": np.dtype("uint16")}
_NAME_OF = {np.dtype(name): name for name in _NAMES}
_PYTHON = {bool: "bool", int: "int64", float: "float64"}
_NUMBERS = {kind: np.dtype(name) for kind, name in _PYTHON.items()}
_INT, _FLOAT = ("int", "int64", 0), ("float", "float64", 0)
_ndarray, _array, _INT64 = np.ndarray, np.array, np.dtype("int64")  # numpy's attributes are slow to look up
_NONE = ("none",)
_MAX_RANK = 64
_MARSHAL_FROM = 64  # numbers in a list
_PLAIN_LEAVES = {
    *((kind.__name__, dtype, 0) for kind, dtype in _PYTHON.items()),
    *(("numbers", dtype, 1) for dtype in _PYTHON.values()),
    *((kind, "uint8", 1) for kind in ("str", "bytes", "bigint")),
}


class Unstorable(Error):
    """A value that no cache can hold. `path` grows as the error leaves each container."""

    def __init__(self, what: str, fix: str) -> None:
        super().__init__(what, fix)
        self.path: list[str | int] = []

    def __str__(self) -> str:
        shown = "".join(f".{step}" if isinstance(step, str) else f"[{step}]" for step in self.path[:12])
        return f"Cannot store {shown.removeprefix('.')}: {self.args[0]}. {self.args[1]}"


def flatten(value: object, name: str) -> Flat:
    """A value's structure and its C-ordered arrays, which may share memory with it. Errors call it `name`."""
    if type(value) is _ndarray:
        dtype = _NAME_OF.get(value.dtype)
        if dtype and value.flags.c_contiguous and 0 < value.nbytes <= MAX_BYTES:
            return ("array", dtype, value.ndim), [value]
    elif type(value) is float:
        return _FLOAT, [_array(value)]
    elif type(value) is int and value.bit_length() < 64:
        return _INT, [_array(value, _INT64)]
    elif type(value) is list and (numbers := numbers_of(value)) is not None and numbers.nbytes <= MAX_BYTES:
        return ("numbers", _NAME_OF[numbers.dtype], 1), [numbers]
    walk = _Walk()
    try:
        return walk.visit(value, 0), walk.arrays
    except Unstorable as error:
        error.path.insert(0, name)
        raise


def numbers_of(values: list[Any]) -> NDArray[Any] | None:
    """A list of Python numbers of one type, such as token ids, is one array. None for any other list."""
    kind = type(values[0]) if values else None
    if kind not in _NUMBERS:
        return None
    if kind is int and len(values) >= _MARSHAL_FROM and (small := _small_ints(values)) is not None:
        return small
    if list(map(type, values)).count(kind) < len(values):
        return None
    try:
        return np.fromiter(values, _NUMBERS[kind], len(values))
    except OverflowError:
        return None


def _small_ints(values: list[Any]) -> NDArray[np.int64] | None:
    """marshal checks and converts a list in one pass, three times as fast as numpy converts it.

    After a head of five bytes, it writes each plain int of 32 bits, and nothing else, as "i" and four bytes.
    """
    try:
        data = marshal.dumps(values, 2)
    except ValueError:
        return None
    if data[5::5] != b"i" * len(values):
        return None
    return np.ndarray(len(values), "<i4", data, 6, 5).astype(np.int64)


def too_large(size: int) -> Unstorable:
    return Unstorable(f"{show_size(size)}, over the limit of {MAX_BYTES >> 20:,} MB", "Split it into several samples.")


def fields_of(value: object) -> dict[str, object] | None:
    """A dataclass instance's fields, uncopied. None for anything else, and for an `fc.Sample`, which is no value."""
    kind = type(value)
    if not dataclasses.is_dataclass(kind) or _is_a(value, "featcache.job.api", "Sample"):
        return None
    return {field.name: getattr(value, field.name) for field in dataclasses.fields(kind)}


def _is_a(value: object, module: str, name: str) -> bool:
    """`isinstance` without an import: if the module is not loaded, no value can be of its class."""
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def _pixels(image: Any) -> NDArray[Any]:
    """A PIL image as (height, width) or (height, width, channels), unless that would hide what the numbers mean."""
    # A phone's JPEG is often an MPO, whose further frames are previews.
    if getattr(image, "is_animated", False) and image.format != "MPO":
        fix = "Use `np.asarray(value)` for the current frame, or return a list with an array for each frame."
        raise Unstorable(f"an image of {image.n_frames} frames", fix)
    if getattr(image, "tile", None) and image.fp is None:
        raise Unstorable("an image whose file was closed unread", "Call `image.load()` inside the `with` block.")
    image.load()
    if image.mode in ("P", "PA"):
        fix = 'Use `value.convert("RGB")` or "RGBA" for its colours, or `np.asarray(value)` for a mask\'s class ids.'
        raise Unstorable("an image with a palette", fix)
    if image.mode == "1":
        return np.asarray(image.convert("L")) > 0  # PIL's own array has the byte 255 for True
    if len(image.getbands()) > 1 and image.mode not in ("LA", "RGB", "RGBA"):
        fix = 'Use `value.convert("RGB")`, or `np.asarray(value)` for its channels as they are.'
        raise Unstorable(f"an image in {image.mode}, which as an array would pass for RGB or RGBA", fix)
    return np.asarray(image)


class _Walk:
    __slots__ = ("arrays", "nodes", "size")

    def __init__(self) -> None:
        self.arrays: list[NDArray[Any]] = []
        self.nodes = 0
        self.size = 0

    def visit(self, value: Any, depth: int) -> Structure:
        kind = type(value)
        if kind is np.ndarray:
            return self.leaf("array", value)
        if kind in _PYTHON:
            try:
                self.arrays.append(np.array(value, _PYTHON[kind]))
            except OverflowError:
                return self.text("bigint", hex(value).encode())
            return kind.__name__, _PYTHON[kind], 0
        if value is None:
            return _NONE
        if isinstance(value, str):
            return self.text("str", value.encode("utf-8", "surrogatepass"))
        if isinstance(value, (bytes, bytearray)):
            return self.text("bytes", value)
        if isinstance(value, list):
            if (numbers := numbers_of(value)) is not None:
                return self.leaf("numbers", numbers)
            return "list", self.children(range(len(value)), value, depth)
        if isinstance(value, tuple):
            return "tuple", self.children(range(len(value)), value, depth)
        if isinstance(value, Mapping):
            keys = tuple(key if type(key) is str else _plain_key(key) for key in value)
            return "dict", keys, self.children(keys, value.values(), depth)
        return self.rare(value, depth)

    def rare(self, value: object, depth: int) -> Structure:
        if isinstance(value, np.generic):
            return self.leaf("scalar", np.asarray(value))
        if isinstance(value, np.ndarray):
            if hasattr(value, "mask"):
                raise Unstorable("a masked array", "Return its data and its mask as two arrays.")
            return self.leaf("array", np.asarray(value))
        if isinstance(value, (int, float)):
            return self.visit(int(value) if isinstance(value, int) else float(value), depth)
        torch = sys.modules.get("torch")
        if torch and isinstance(value, torch.Tensor):
            tensor = value.detach().cpu()
            if tensor.dtype == torch.bfloat16 and tensor.layout == torch.strided:
                return self.leaf("array", tensor.view(torch.int16).numpy().view("uint16"), "bfloat16")
            try:
                return self.leaf("array", tensor.numpy())
            except (TypeError, RuntimeError):
                fix = "Make it dense and real, as with `value.to_dense()`, `torch.view_as_real(value)` or `.float()`."
                raise Unstorable(f"a {tensor.layout} tensor of {tensor.dtype}", fix) from None
        fields = fields_of(value)
        if fields is not None:
            return self.visit(fields, depth)
        if _is_a(value, "PIL.Image", "Image"):
            return self.leaf("array", _pixels(value))
        if _is_a(value, "jax", "Array") and type(value).__name__ != "PRNGKeyArray":
            return self.leaf("array", np.asarray(value))
        raise Unstorable(type(value).__name__, advice.for_object(value))

    def children(self, steps: Sequence[str | int], values: Iterable[object], depth: int) -> tuple[Structure, ...]:
        self.nodes += len(steps)
        if depth >= MAX_DEPTH:
            raise Unstorable(f"nested more than {MAX_DEPTH} deep", "Does it contain itself?")
        if self.nodes > MAX_NODES:
            raise Unstorable(f"more than {MAX_NODES:,} separate values", "Stack them into arrays.")
        found: list[Structure] = []
        try:
            for value in values:
                found.append(self.visit(value, depth + 1))
        except Unstorable as error:
            error.path.insert(0, steps[len(found)])
            raise
        return tuple(found)

    def text(self, kind: str, data: bytes | bytearray) -> Structure:
        return self.leaf(kind, np.frombuffer(data, np.uint8))

    def leaf(self, kind: str, array: NDArray[Any], dtype: str | None = None) -> Structure:
        self.size += array.nbytes
        if self.size > MAX_BYTES or (not array.size and max(array.shape) >= 1 << 32):
            raise too_large(max(self.size, *array.shape, 0))
        dtype = dtype or _NAME_OF.get(array.dtype)
        if dtype is None:
            dtype = array.dtype.name
            if dtype not in DTYPES:
                fix = advice.for_dtype(array.dtype)
                raise Unstorable(f"{'an array of' if kind == 'array' else 'numpy'} {array.dtype}", fix)
            array = array.view("uint16") if dtype == "bfloat16" else array.astype(dtype)
        self.arrays.append(array if array.flags.c_contiguous else np.ascontiguousarray(array))
        return kind, dtype, array.ndim


def _plain_key(key: object) -> str | int:
    if isinstance(key, str):
        return "".join(key)
    if isinstance(key, (int, np.integer)) and not isinstance(key, bool):
        return int(key)
    raise Unstorable(f"a dict key of type {type(key).__name__}", "Use str or int keys.")


def walk(structure: Structure, path: Path = ()) -> Iterator[tuple[Path, Structure]]:
    """Each childless node with its path, in the order of the arrays. A list position `i` is the step `(i,)`."""
    kind = structure[0]
    if kind in ("dict", "list", "tuple") and structure[-1]:
        steps = structure[1] if kind == "dict" else [(place,) for place in range(len(structure[1]))]
        for step, child in zip(steps, structure[-1]):
            yield from walk(child, (*path, step))
    else:
        yield path, structure


def leaves(structure: Structure) -> list[tuple[Path, Structure]]:
    """The nodes that stand for an array."""
    return [(path, node) for path, node in walk(structure) if node[0] not in ("dict", "list", "tuple", "none")]


def is_leaf(kind: object, dtype: object, rank: object) -> bool:
    """Whether `flatten` can make this node. Others may convert to far more than their bytes."""
    if kind in ("array", "scalar"):
        return dtype in DTYPES and type(rank) is int and 0 <= rank <= (_MAX_RANK if kind == "array" else 0)
    return (kind, dtype, rank) in _PLAIN_LEAVES


def converter(kind: str, dtype: str, tensors: bool) -> Convert:
    """What turns a leaf's stored array into its value, or None where it is the value."""
    if kind == "array" and tensors:
        import torch

        if dtype == "bfloat16":
            return lambda array: torch.from_numpy(array.view("int16")).view(torch.bfloat16)
        return torch.from_numpy if hasattr(torch, dtype) else None  # before 2.3, it has no wide unsigned types
    if dtype == "bfloat16":
        return _widen if kind == "array" else lambda array: _widen(array)[()]
    return _CONVERTERS[kind]


def _widen(array: NDArray[Any]) -> NDArray[np.float32]:
    wide = array.astype(np.uint32)
    wide <<= np.uint32(16)
    return wide.view(np.float32)


_CONVERTERS: dict[str, Convert] = {
    "array": None,
    "scalar": lambda array: array[()],
    "bool": np.ndarray.item,
    "int": np.ndarray.item,
    "float": np.ndarray.item,
    "numbers": np.ndarray.tolist,
    "bytes": np.ndarray.tobytes,
    "str": lambda array: array.tobytes().decode("utf-8", "surrogatepass"),
    "bigint": lambda array: int(array.tobytes(), 16),
}


def assembler(structure: Structure) -> Callable[[Iterator[object]], object]:
    """What builds the value from an iterator over its leaves' values."""
    kind = structure[0]
    if kind == "none":
        return lambda values: None
    if kind not in ("dict", "list", "tuple"):
        return next
    parts = [assembler(child) for child in structure[-1]]
    if len(structure[1]) != len(parts):  # it would run out of values, and a StopIteration silently ends a user's loop
        raise ValueError("a container's keys and children differ in number")
    if kind == "dict":
        keys = structure[1]
        if all(part is next for part in parts):
            return lambda values: dict(zip(keys, values))  # zip stops at the last key without taking a value
        return lambda values: {key: part(values) for key, part in zip(keys, parts)}
    container = list if kind == "list" else tuple
    return lambda values: container([part(values) for part in parts])
