"""What a model's own files say about how its embeddings are made."""

from __future__ import annotations

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, Any, Optional

from huggingface_hub import try_to_load_from_cache
from transformers.utils.hub import cached_file

import featcache as fc

if TYPE_CHECKING:
    from featcache.recipes.embed.job import Embed

MODEL_FILE = "config_sentence_transformers.json"
_MODES = {"mean_tokens": "mean", "mean": "mean", "cls_token": "cls", "cls": "cls"}
_KINDS = ("bert", "roberta", "distilbert", "camembert", "albert", "xlm-roberta", "xlnet")  # in a config's name
_ARGUMENTS = (
    *("model_args", "tokenizer_args", "config_args"),
    *("model_kwargs", "processor_kwargs", "config_kwargs", "processing_kwargs"),
)
_IDLE_ARGUMENTS = {"trust_remote_code", "add_pooling_layer", "padding_side", "dtype", "torch_dtype"}
_PLAIN_OUTPUTS = [
    ("forward", "last_hidden_state"),
    ("get_text_features", "pooler_output"),
    ("get_image_features", "pooler_output"),
]


@dataclass
class Published:
    """A sentence-transformers model's settings. Any other model has the defaults."""

    modules: dict[str, str] = field(default_factory=dict)  # each one's folder, by the name of its class
    kind: str = "SentenceTransformer"  # the class that loads it
    pooling: Optional[str] = None  # mean or cls
    width: Optional[int] = None
    pools_prompt: bool = True
    prompt: str = ""
    lower_case: bool = False
    max_length: Optional[int] = None
    max_length_file: str = ""
    truncate_dim: Optional[int] = None
    own_code: list[str] = field(default_factory=list)  # classes that are not sentence-transformers'
    further: list[str] = field(default_factory=list)  # layers, poolings and options that only that library applies
    is_partial: bool = False  # the hub is out of reach, and MODEL_FILE was never fetched


@contextmanager
def loading(job: Embed) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, ImportError) as error:
        name, cause = os.path.expanduser(job.model), str(error).strip()
        if name.startswith((".", "/")) and not os.path.isdir(name):  # transformers has taken it for a name on the hub
            cause = "there is no such folder. Give the folder that holds its config.json."
        raise fc.UsageError(f"The model {job.model} does not load: {cause}") from None


def read_published(job: Embed) -> Published:
    read = partial(_read_json, job)
    listed = read("modules.json")
    if not listed:
        return Published()
    modules = {module["type"].rpartition(".")[2]: module["path"] for module in listed}
    model = read(MODEL_FILE) or {}
    found = Published(modules, model.get("model_type") or Published.kind)
    if not model and not os.path.isdir(os.path.expanduser(job.model)):  # offline, any file seems not to exist
        found.is_partial = try_to_load_from_cache(job.model, MODEL_FILE, revision=job.revision) is None
    found.own_code = [module["type"] for module in listed if not module["type"].startswith("sentence_transformers.")]
    found.further = sorted(set(modules) - {"Transformer", "Pooling", "Normalize"})
    if found.kind == Published.kind:
        found.prompt = (model.get("prompts") or {}).get(model.get("default_prompt_name")) or ""
        found.truncate_dim = model.get("truncate_dim")

    if "Pooling" in modules:
        pooling = read(f"{modules['Pooling']}/config.json") or {}
        modes = [name[13:] for name, on in pooling.items() if name.startswith("pooling_mode_") and on]
        mode = str(pooling.get("pooling_mode") or " and ".join(modes))
        found.pooling = _MODES.get(mode)
        found.further += [] if found.pooling else [f"{mode} pooling"]
        found.pools_prompt = pooling.get("include_prompt", True)
        found.width = pooling.get("embedding_dimension") or pooling.get("word_embedding_dimension")

    if modules.get("Transformer"):
        found.further.append(f"its transformer in {modules['Transformer']}")
    for name in (f"sentence_{kind}_config.json" for kind in _KINDS):
        if transformer := read(name):
            found.lower_case = bool(transformer.get("do_lower_case"))
            found.max_length = transformer.get("max_seq_length")
            found.max_length_file = name
            found.further += _further_options(transformer) if found.kind == Published.kind else []
            break
    return found


def _further_options(transformer: dict[str, Any]) -> list[str]:
    found = [name for name in _ARGUMENTS if set(transformer.get(name) or ()) - _IDLE_ARGUMENTS]
    if (task := transformer.get("transformer_task", "feature-extraction")) != "feature-extraction":
        found.append(f"the task {task}")
    for modality, call in (transformer.get("modality_config") or {}).items():
        if modality == "message":
            found.append("a chat template")
        elif modality in ("text", "image") and (call["method"], call["method_output_name"]) not in _PLAIN_OUTPUTS:
            found.append(f"the output {call['method_output_name']}")
    return found


def _read_json(job: Embed, name: str) -> Any:
    model = os.path.expanduser(job.model)
    with loading(job):
        path = cached_file(model, name, revision=job.revision, _raise_exceptions_for_missing_entries=False)
        if path is None:
            return None
        with open(path, encoding="utf-8") as file:
            return json.load(file)
