"""What to tell someone whose value no cache can hold. Classes go by name, so that none is imported."""

from __future__ import annotations

import numpy as np

_ANY_OBJECT = "Return a dict or a dataclass of the parts that you need: arrays, tensors, numbers, str, bytes or None."
_TO_TEXT = "Use `str(value)`."
_TO_LIST = "Use `list(value)`."
_TO_PARTS = "Use `np.stack([value.real, value.imag], -1)`."
_SPARSE = "Use `value.toarray()`, or return `row`, `col`, `data` and `shape` of `value.tocoo()` in a dict."

# By top-level package and class name. The nearest base class counts.
_FOR_CLASS = {
    "builtins.set": "Use `sorted(value)`.",
    "builtins.frozenset": "Use `sorted(value)`.",
    "builtins.complex": _TO_PARTS,
    "builtins.memoryview": "Use `bytes(value)`.",
    "builtins.range": _TO_LIST,
    "builtins.generator": _TO_LIST,
    "builtins.map": _TO_LIST,
    "builtins.filter": _TO_LIST,
    "builtins.zip": _TO_LIST,
    "builtins.dict_keys": _TO_LIST,
    "builtins.dict_values": _TO_LIST,
    "builtins.dict_items": _TO_LIST,
    "builtins.function": "Call it, and return its result.",
    "builtins.method": "Call it, and return its result.",
    "builtins.builtin_function_or_method": "Call it, and return its result.",
    "collections.deque": _TO_LIST,
    "array.array": "Use `np.asarray(value)`.",
    "types.SimpleNamespace": "Use `vars(value)`.",
    "argparse.Namespace": "Use `vars(value)`.",
    "datetime.datetime": "Use `value.isoformat()` for text, or `value.timestamp()` for seconds.",
    "datetime.date": "Use `value.isoformat()` for text, or `value.toordinal()` for days.",
    "datetime.time": "Use `value.isoformat()`.",
    "datetime.timedelta": "Use `value.total_seconds()`.",
    "decimal.Decimal": "Use `str(value)` to keep every digit, or `float(value)`.",
    "fractions.Fraction": "Use `value.as_integer_ratio()` to keep it exact, or `float(value)`.",
    "enum.Enum": "Use `value.name` or `value.value`.",
    "pathlib.PurePath": "Use `str(value)` for the path, or `value.read_bytes()` for the file's content.",
    "uuid.UUID": _TO_TEXT,
    "featcache.Sample": "Only `samples` may give an fc.Sample. Here, return its data alone.",
    "featcache.Skip": "To leave the sample out, raise fc.Skip instead of returning it.",
    "pandas.DataFrame": 'Use `{name: value[name].to_numpy() for name in value}`, or with text `value.to_dict("list")`.',
    "pandas.Series": "Use `value.to_numpy()`, `value.tolist()` for text, or `value.to_dict()` to keep its index.",
    "pandas.Index": "Use `value.to_numpy()`, or `value.tolist()` for text.",
    "pandas.ExtensionArray": "Use `value.to_numpy()`, or `value.tolist()` for text.",
    "pandas.NAType": "Use None or NaN for a missing value.",
    "pandas.NaTType": "Use None or NaN for a missing value.",
    "pandas.Period": _TO_TEXT,
    "polars.DataFrame": "Use `value.to_dict(as_series=False)`.",
    "polars.Series": "Use `value.to_numpy()`, or `value.to_list()` for text.",
    "pyarrow.Scalar": "Use `value.as_py()`.",
    "pyarrow.Array": "Use `value.to_numpy()`, or `value.to_pylist()` for text, lists and nulls.",
    "pyarrow.ChunkedArray": "Use `value.to_numpy()`, or `value.to_pylist()` for text, lists and nulls.",
    "pyarrow.Table": "Use `value.to_pydict()`.",
    "pyarrow.RecordBatch": "Use `value.to_pydict()`.",
    "scipy.spmatrix": _SPARSE,
    "scipy.sparray": _SPARSE,
    "tokenizers.Encoding": 'Return the parts that you need, such as `{"ids": value.ids}`.',
    "pydantic.BaseModel": "Use `value.model_dump()`.",
    "jax.PRNGKeyArray": "Use `jax.random.key_data(value)`.",
}

# By `dtype.kind`.
_FOR_DTYPE = {
    "U": "Use `value.tolist()`: lists of str are stored.",
    "T": "Use `value.tolist()`: lists of str are stored.",
    "S": "Use `value.tolist()`: lists of bytes are stored.",
    "O": "Use `value.tolist()` for text or rows of unequal length, or `value.astype(...)` for numbers.",
    "M": 'Use `value.astype("int64")`, which counts in the unit of its dtype.',
    "m": 'Use `value.astype("int64")`, which counts in the unit of its dtype.',
    "c": _TO_PARTS,
}


def for_object(value: object) -> str:
    for base in type(value).__mro__:
        package = str(base.__module__).partition(".")[0]
        advice = _FOR_CLASS.get(f"{package}.{base.__name__}")
        if advice:
            return advice
    if hasattr(type(value), "__attrs_attrs__"):
        return "Use `attrs.asdict(value)`."
    if hasattr(type(value), "__array__"):
        return "Use `np.asarray(value)`."
    return _ANY_OBJECT


def for_dtype(dtype: np.dtype[np.generic]) -> str:
    if dtype.names:
        return "Use `{name: value[name] for name in value.dtype.names}`."
    return _FOR_DTYPE.get(dtype.kind, "Use `value.astype(...)`: arrays hold bool, int, uint or float up to 64 bits.")
