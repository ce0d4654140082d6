"""Loads a backbone's weights from another toolkit's checkpoint, without running pickled code."""

import argparse
import pickle
import re
import sys
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Mapping
from typing import Any

import numpy as np
import safetensors.torch
import torch
from torch import Tensor, nn

from greyreid.core.runtime.errors import UserError
from greyreid.core.runtime.files import open_input

StateDict = dict[str, Tensor]

# The keys under which checkpoints nest a state dict: timm and torchreid, fast-reid, then others.
_CONTAINER_KEYS = ("state_dict_ema", "state_dict", "model", "model_state_dict", "net", "teacher")
# Tensors that do not affect the feature map, and so need not match.
_OPTIONAL_KEY_PATTERN = re.compile(
    r"(fc|head|classif|bottleneck|bn_?neck|pre_logits|last_linear|aux|pixel_|mask_token)"
    r"|.*num_batches_tracked$",
    re.IGNORECASE,
)
_GREYREID_KEY_PATTERN = re.compile(r"(\w+/weights/network\.)?backbones\.\d\.body\.")


def load_pretrained(body: nn.Module, backbone_name: str, path: str) -> None:
    """Load the state dict or training checkpoint at `path` into `body`.

    Raises:
        UserError: If the file cannot be read safely, or any backbone tensor is missing, unexpected
            or of another shape. `backbone_name` appears in the message, and `body` is unchanged.
    """
    expected, stored = body.state_dict(), _read_state_dict(path)
    if any(map(_GREYREID_KEY_PATTERN.match, stored)):
        raise UserError(
            f"model.pretrained: {path} was written by greyreid; set model.init to its run instead"
        )
    prefix = _find_key_prefix(stored, expected)
    weights = {key.removeprefix(prefix): w for key, w in stored.items() if key.startswith(prefix)}
    if _describe_mismatches(weights, expected):
        weights = _apply_timm_filter(weights, body)
    if mismatches := _describe_mismatches(weights, expected):
        raise UserError(
            f"model.pretrained: {path} does not match model.backbone={backbone_name}: "
            f"{'; '.join(mismatches)}. Set model.backbone to the model that it was saved from"
        )
    matching = {
        key: weights[key]
        for key, tensor in expected.items()
        if key in weights and weights[key].shape == tensor.shape
    }
    body.load_state_dict(matching, strict=False)


def _read_state_dict(path: str) -> StateDict:
    with open_input(path) as file:
        header = file.read(32)
    if torch.serialization.MAGIC_NUMBER.to_bytes(10, "little") in header:
        raise UserError(
            f"model.pretrained: {path} is in the format of PyTorch before 1.6, which cannot be "
            "loaded without running its pickled code. If you trust it, convert it with "
            "torch.save(torch.load(OLD, 'cpu', weights_only=False), NEW)"
        )
    contents: Any
    try:
        if header[8:9] == b"{":  # safetensors: an 8-byte length, then a JSON header
            contents = safetensors.torch.load_file(path)
        else:
            with torch.serialization.safe_globals(_list_safe_globals()):
                contents = torch.load(path, "cpu", weights_only=True)
    except Exception as error:  # each format's parser raises different exception types
        cause = "it is corrupt, or contains no weights"
        blocked_global = re.search(r"GLOBAL (\S+)", str(error))
        if blocked_global and isinstance(error, pickle.UnpicklingError):
            cause = f"unpickling it would run {blocked_global[1]}"
        raise UserError(
            f"model.pretrained: cannot read {path}: {cause}; use a state dict or a safetensors file"
        ) from None
    if not isinstance(contents, Mapping):
        return {}
    nested = (contents[key] for key in _CONTAINER_KEYS if isinstance(contents.get(key), Mapping))
    state_dict = next(nested, contents)
    return {str(key): value for key, value in state_dict.items() if isinstance(value, Tensor)}


def _list_safe_globals() -> list[Any]:
    """Return the plain data types that checkpoints store beside weights, such as NumPy scalars."""
    constructors = {
        "scalar": np.float64(0).__reduce__()[0],
        "_reconstruct": np.empty(0).__reduce__()[0],
    }
    return [
        *(
            (constructor, f"numpy.{package}.multiarray.{name}")
            for name, constructor in constructors.items()
            for package in ("core", "_core")  # NumPy 1 and NumPy 2
        ),
        *(type(np.dtype(code)) for code in "?efdil"),
        *(np.dtype, np.ndarray, Counter, OrderedDict, defaultdict, argparse.Namespace),
    ]


def _find_key_prefix(stored: StateDict, expected: StateDict) -> str:
    """Return the prefix, such as `module.`, under which `stored` has most keys of `expected`."""
    match_counts: Counter[str] = Counter()
    for key in stored:
        starts = [0, *(dot.end() for dot in re.finditer(r"\.", key))]
        match_counts.update(key[:start] for start in starts if key[start:] in expected)
    ranked = match_counts.most_common(2)
    if len(ranked) == 2 and ranked[0][1] == ranked[1][1] > len(expected) / 2:
        raise UserError(
            f"model.pretrained contains two backbones, {ranked[0][0]} and {ranked[1][0]}; "
            "save one of them to a separate file"
        )
    return ranked[0][0] if ranked else ""


def _describe_mismatches(actual: StateDict, expected: StateDict) -> list[str]:
    """Return one phrase for each type of mismatch among the backbone's tensors."""
    keys_by_problem = {
        "are missing": [key for key in expected if key not in actual],
        "are unexpected": [key for key in actual if key not in expected],
        "have a different shape": [
            key for key in expected if key in actual and actual[key].shape != expected[key].shape
        ],
    }
    phrases = []
    for problem, keys in keys_by_problem.items():
        if required_keys := [key for key in keys if not _OPTIONAL_KEY_PATTERN.match(key)]:
            phrases.append(f"{len(required_keys)} tensors {problem}, such as {required_keys[0]}")
    return phrases


def _apply_timm_filter(weights: StateDict, body: nn.Module) -> StateDict:
    """Convert the original authors' key names to timm's, and resize position embeddings."""
    filter_function = getattr(sys.modules[type(body).__module__], "checkpoint_filter_fn", None)
    try:
        return filter_function(dict(weights), body) if filter_function else weights
    except Exception:  # another architecture's weights: the caller reports the mismatches
        return weights
