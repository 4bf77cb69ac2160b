"""Batches that a language model would misread. The fields are known by the names that transformers gives them."""

from __future__ import annotations

import warnings
from collections.abc import Mapping

import torch


def warn_of_padded_tokens(batch: object, fills: Mapping[str, float], *, is_as_stored: bool) -> None:
    """`fills` is by field, with the one for all fields under an empty name."""
    if not isinstance(batch, dict):
        return
    problems = []
    theirs, ours = batch.get("attention_mask"), batch.get("attention_mask_mask")
    if isinstance(theirs, torch.Tensor) and isinstance(ours, torch.Tensor) and theirs.shape == ours.shape:
        if fills.get("") and "attention_mask" not in fills:
            problems.append(
                f"fill={fills['']} also pads attention_mask, so the model will attend to the padding. Name the field: "
                f"fill={{'input_ids': {fills['']}}}."
            )
        if is_as_stored and (ours & (theirs == 0)).any():  # it padded to its batch's longest text
            problems.append(
                "The samples were stored with the tokenizer's padding, so masks such as input_ids_mask count it as "
                "data. Use attention_mask, or build again without the tokenizer's padding=."
            )
    if {"input_ids_mask", "labels_mask"} <= batch.keys() and "labels" not in fills and fills.get("", 0) >= 0:
        problems.append(
            f"labels is padded with {fills.get('', 0)}, which a loss counts as a real label. For transformers and "
            "cross_entropy, add 'labels': -100 to fill=. If your loss uses labels_mask, confirm with 'labels': 0."
        )
    tokens = batch.get("input_ids")
    if isinstance(tokens, torch.Tensor) and tokens.ndim == 3 and tokens.shape[1] == 1:
        problems.append(
            f"input_ids has the shape {tuple(tokens.shape)}, where a model takes (batch, tokens). A tokenizer adds the "
            "1 if it is given one text and return_tensors=. Leave that argument out."
        )
    for problem in problems:
        warnings.warn(problem, stacklevel=1)
