"""Decides which of a model's parameters and buffers a checkpoint must fill: all, except for the cases listed here."""

import collections
import dis
import functools
import inspect
import re
import sys
from collections.abc import Iterator
from types import CodeType
from typing import Any

import numpy
from sglang.srt.layers.linear import ColumnParallelLinear, RowParallelLinear
from sglang.srt.layers.vocab_parallel_embedding import ParallelLMHead, VocabParallelEmbedding
from sglang.srt.runtime_context import get_parallel

from sglang_xpu.weights.checkpoint import unused
from sglang_xpu.weights.checkpoint.audit import Target


class Requirements:
    """Built after the load. A target's `cells()` are > 0 where it was loaded, < 0 for a constant, and 0 elsewhere."""

    def __init__(self, model: Any, config: Any, targets: list[Target], buffers: set[Target]) -> None:
        self.model, self.config, self.buffers = model, config, buffers
        self.counterparts: dict[str, list[Target]] = collections.defaultdict(list)  # by name without layer numbers
        for target in targets:
            self.counterparts[_without_numbers(target.name)].append(target)

    def are_met(self, target: Target) -> bool:
        """Returns whether the load filled as much of this parameter or buffer as the model needs."""
        if target.cells().all() or target.replaced or unused.COMPUTED.search(target.name):
            return True
        config, path = self.config, target.name.split(".")
        block, module = (self.model.get_submodule(".".join(path[:end])) for end in (-2, -1))
        counterparts = self.counterparts[_without_numbers(target.name)]
        if target in self.buffers:  # most buffers are computed, so require one only if other layers loaded theirs
            return not any(other.cells().max() > 0 for other in counterparts)
        if config.is_draft_model and (isinstance(module, VocabParallelEmbedding) or target.meta.ndim < 2):
            return True  # a draft shares the main model's embedding and lm_head, and some drafts lack biases
        if isinstance(module, ParallelLMHead) and not config.is_generation:
            return True
        if unused.MEDIA.search(target.name) and not self._reads_media():
            return True
        # Such a layer reads another's KV cache. Every layer of Gemma 4's assistant does, but is marked only later.
        if getattr(block, "is_kv_shared_layer", False) or hasattr(self.model, "assistant_config"):
            if path[-2] == "qkv_proj":
                return bool(target.coverage.of(target.meta[: block.q_size]).all())
            if path[-2] in ("k_proj", "v_proj", "k_norm", "v_norm"):
                return True
        if "audio_tokenizer" in path:  # MiMo loads it from a folder of its own as it is built
            return True
        if path[-1] == "router_states_scale" and target is counterparts[0]:
            return True  # Zaya's first router has no earlier one to scale
        if config.hf_config.model_type == "whisper" and path[-2:] == ["qkv_proj", "bias"]:  # its keys have no bias
            query, _, value = target.meta.chunk(3)
            return bool(target.coverage.of(query).all() and target.coverage.of(value).all())
        is_linear = isinstance(module, ColumnParallelLinear | RowParallelLinear)
        if path[-1] == "bias" and len(counterparts) > 1 and is_linear:
            # SGLang builds some biases that a model lacks in every layer. They begin as 0.
            return all(numpy.array_equal(other.cells() == 0, target.cells() == 0) for other in counterparts)
        return any(not name.isdigit() and name not in self._live_names for name in path)  # a module never called

    def _reads_media(self) -> bool:
        elsewhere = getattr(self.config.hf_config, "language_only", False) or not get_parallel().pp_group.is_first_rank
        return bool(self.config.is_multimodal) and not elsewhere

    @functools.cached_property
    def _live_names(self) -> set[str]:
        """Returns the module names under which the checkpoint filled something, or that the model's code reads.

        Some models build a module that they never call, such as Falcon-H1's `q_norm`. No checkpoint has its weights.
        """
        filled = (target for group in self.counterparts.values() for target in group if target.cells().max() > 0)
        names = {word for target in filled for word in target.name.split(".")}
        for cls in {type(module) for module in self.model.modules()}:
            helpers = filter(inspect.isfunction, vars(sys.modules[cls.__module__]).values())
            for function in (*_methods(cls), *helpers):
                if code := getattr(inspect.unwrap(function), "__code__", None):
                    names.update(_names_read(code))
        return names


def _methods(cls: type) -> Iterator[Any]:
    """Yields a class's methods. An overridden method is included only if the override uses `super`."""
    for name in dir(cls):
        for member in (vars(base)[name] for base in cls.__mro__ if name in vars(base)):
            function = member.fget if isinstance(member, property) else member
            if not inspect.isroutine(function):
                break
            yield function
            if "super" not in getattr(getattr(inspect.unwrap(function), "__code__", None), "co_names", ()):
                break


def _names_read(code: CodeType) -> Iterator[str]:
    """Yields the attributes that the code reads, and its string constants, which it may pass to `getattr`.

    The strings in `__init__` are left out, because they include the prefix of every layer that it builds.
    """
    reading = ("LOAD_ATTR", "LOAD_METHOD") if code.co_name == "__init__" else ("LOAD_ATTR", "LOAD_METHOD", "LOAD_CONST")
    for step in dis.get_instructions(code):
        if isinstance(step.argval, CodeType):
            yield from _names_read(step.argval)
        elif isinstance(step.argval, str) and step.opname in reading:
            yield step.argval


def _without_numbers(name: str) -> str:
    return re.sub(r"\b\d+\b", "", name)
