"""The rank, the scale and the targets that an adapter's configuration gives each module."""

import math
import re
from collections.abc import Callable, Mapping
from typing import Any

import torch

from sglang_xpu.adapters.fields import check_fields
from sglang_xpu.adapters.layout import layer_of
from sglang_xpu.adapters.refusal import Refusal
from sglang_xpu.adapters.update import Update

_COLLECTIONS = (list, tuple, set, frozenset)  # LoraConfig.to_dict() leaves sets where the file has lists


class Options:
    """Modules are named as in the model that peft wrapped, such as model.layers.0.mlp.up_proj."""

    def __init__(self, config: Any) -> None:
        if not isinstance(config, Mapping):
            raise Refusal(f"its configuration is a {type(config).__name__}, not a JSON object. Save the adapter again.")
        check_fields(config)
        self._rank = _per_module(config, "r", "rank_pattern", _check_rank)
        self._alpha = _per_module(config, "lora_alpha", "alpha_pattern", _check_alpha)
        self._stabilised = config.get("use_rslora")
        if self._stabilised not in (None, True, False):
            raise _malformed("use_rslora", self._stabilised, "true or false")
        self.tied = bool(config.get("ensure_weight_tying"))
        everything = config.get("target_modules") in ("all-linear", "all")
        self._modules = (lambda name: True) if everything else _matcher(config, "target_modules")
        self._parameters = _matcher(config, "target_parameters")
        self._excluded = _matcher(config, "exclude_modules")
        self._layers = _layers(config.get("layers_to_transform"))

    def rank(self, name: str) -> int:
        return int(self._rank(name))

    def scale(self, name: str) -> float:
        rank = self.rank(name)
        return self._alpha(name) / (math.sqrt(rank) if self._stabilised else rank)

    def update(self, name: str, a: torch.Tensor, b: torch.Tensor) -> Update:
        """The factors [..., rank, inputs] and [..., outputs, rank] with their scale, if they have the stated rank."""
        key = f"{name}.weight" if self._parameters(f"{name}.weight") else name
        rank = self.rank(key)
        if min(a.ndim, b.ndim) < 2 or (a.shape[-2], b.shape[-1]) != (rank, rank):
            raise Refusal(
                f"the factors of {name} have shapes {list(a.shape)} and {list(b.shape)}, but r and rank_pattern give "
                f"it rank {rank}. Use the configuration that was saved with these weights."
            )
        return Update(name, a, b, self.scale(key))

    def targets(self, name: str) -> bool:
        """Whether peft would adapt this module. It would drop the factors of any other."""
        if self._parameters(f"{name}.weight") or (self.tied and name.endswith(("embed_tokens", "lm_head"))):
            return True
        in_layers = not self._layers or layer_of(name) in (None, *self._layers)
        return in_layers and self._modules(name) and not self._excluded(name)


def _malformed(field: str, value: Any, expected: str) -> Refusal:
    return Refusal(f"{field} is {value!r:.80}, but must be {expected}. Correct the adapter's configuration.")


def _check_alpha(field: str, value: Any) -> None:
    if isinstance(value, bool) or not isinstance(value, int | float) or not math.isfinite(value):
        raise _malformed(field, value, "a number")


def _check_rank(field: str, value: Any) -> None:
    _check_alpha(field, value)
    if value < 1 or value != int(value):
        raise _malformed(field, value, "a positive whole number")


def _compile(field: str, pattern: str) -> re.Pattern[str]:
    try:
        return re.compile(pattern)
    except re.error as error:
        raise _malformed(field, pattern, f"a regular expression ({error})") from error


def _per_module(
    config: Mapping[str, Any], field: str, exceptions: str, check: Callable[[str, Any], None]
) -> Callable[[str], float]:
    """As in peft, the first key that matches the end of a name, from a dot on, overrides the default."""
    default, overrides = config.get(field), config.get(exceptions) or {}
    check(field, default)
    if not isinstance(overrides, Mapping):
        raise _malformed(exceptions, overrides, "an object from module names to numbers")
    for key, value in overrides.items():
        check(f"{exceptions}[{key!r}]", value)
    patterns = [(_compile(exceptions, rf"(.*\.)?({key})"), value) for key, value in overrides.items()]
    return lambda name: next((value for key, value in patterns if key.fullmatch(name)), overrides.get(name, default))


def _matcher(config: Mapping[str, Any], field: str) -> Callable[[str], bool]:
    """As in peft, a string is a regular expression for the whole name and a list holds its possible endings."""
    value = config.get(field) or ()
    if isinstance(value, str):
        pattern = _compile(field, value)
        return lambda name: pattern.fullmatch(name) is not None
    if not isinstance(value, _COLLECTIONS) or not all(isinstance(item, str) for item in value):
        raise _malformed(field, value, "a list of names or a regular expression")
    endings = tuple(f".{item}" for item in value)
    return lambda name: f".{name}".endswith(endings)


def _layers(value: Any) -> list[int]:
    layers = [] if value is None else list(value) if isinstance(value, _COLLECTIONS) else [value]
    if not all(isinstance(layer, int | float) and layer % 1 == 0 for layer in layers):
        raise _malformed("layers_to_transform", value, "a layer's number or a list of them")
    return layers
