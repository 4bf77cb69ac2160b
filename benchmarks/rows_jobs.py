"""The jobs of the rows benchmark, in a module that imports little."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np


def sizes(rows: list[dict[str, Any]]) -> dict[str, list[int]]:
    return {"size": [len(row["text"]) for row in rows]}


@functools.cache
def _tokenizer(file: str) -> Any:
    from tokenizers import Tokenizer

    return Tokenizer.from_file(file)


def token_ids(texts: list[str], file: str) -> dict[str, list[list[int]]]:
    return {"input_ids": [found.ids for found in _tokenizer(file).encode_batch(texts)]}


def tokenise(rows: list[dict[str, Any]], file: str = "") -> dict[str, list[list[int]]]:
    return token_ids([row["text"] for row in rows], file)


class Pictures:
    """Like an ImageFolder: a long list of paths and labels, of files that exist."""

    def __init__(self, folder: str, files: int, length: int) -> None:
        self.samples = [(f"{folder}/{number % files}.npy", number % 1000) for number in range(length)]

    def __len__(self) -> int:
        return len(self.samples)

    def __getitem__(self, index: int) -> tuple[np.ndarray, int]:
        path, label = self.samples[index]
        with open(path, "rb") as file:
            return np.frombuffer(file.read(8), np.uint8), label
