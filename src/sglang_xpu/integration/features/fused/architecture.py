"""Decides for each step whether the fused step replaces a model's own `forward`.

It takes decode and verify steps of a few tokens, unless a torch hook observes the layers.
"""

import logging
from collections.abc import Callable, Container, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from sglang.srt.layers.aux_hidden_states import AuxHiddenStateList
from sglang.srt.runtime_context import get_exec, get_parallel
from torch import Tensor

from sglang_xpu import providers
from sglang_xpu.device import planned
from sglang_xpu.integration.core.layers import Layers
from sglang_xpu.integration.core.seam import Seam
from sglang_xpu.integration.features.fused import step
from sglang_xpu.integration.features.fused.blocks import Layer
from sglang_xpu.integration.features.fused.reading import CannotFuse, Reader, matmul_ops, read_norm, require_type
from sglang_xpu.ops.core.spec import Spec
from sglang_xpu.ops.fused.layout import TOKEN_LIMIT, token_limit
from sglang_xpu.ops.lora.layout import Routing, StaticRouting

logger = logging.getLogger("sglang_xpu")

SIGNATURE = "self, input_ids, positions, forward_batch, input_embeds, pp_proxy_tensors"  # of a body's `forward`
OPS = ("fused.norm", "fused.qkv", "fused.gdn", "fused.swiglu", "fused.moe")
REPLACED = ("norm.rms", "norm.add_rms", "rope", "mrope", "qk_norm_rope", "activation")  # the ops whose work OPS do
REPLACED_LORA = ("lora.linear", "lora.swiglu")


def _allows_fusing(op: str) -> bool:
    """Returns whether the fused step may do this op's work, given the op's provider.

    It may replace our Triton kernels, and Intel's wheel where that is only the default. Any other provider was chosen
    by the user or by a measurement, and must not be bypassed.
    """
    provider = providers.choice(op).provider
    return provider == "triton" or (op in REPLACED and provider == "sglang" and not providers.requested_provider(op))


def external_matmuls(body: Any, tokens: int) -> frozenset[str]:
    """Returns the model's quantised matmul ops that another provider than ours computes for this many tokens."""
    ops = {op for module in body.layers.modules() for op in matmul_ops(module)}
    return frozenset(op for op in ops if providers.choice(op, tokens).provider != "triton")


def listed_layers(body: Any) -> Container[int]:
    """Returns the layers whose input a draft model captures, for a model that keeps a list of them."""
    return body.layers_to_capture


def marked_layers(body: Any) -> Container[int]:
    """Returns the layers whose input a draft model captures, for a model that marks each."""
    return [index for index, layer in enumerate(body.layers) if vars(layer).get("_is_layer_to_capture")]


class FusedModel:
    """A model's layers as the fused step runs them. Raises `CannotFuse` if the model is unsuitable."""

    def __init__(self, architecture: "Architecture", body: Any, external: frozenset[str]) -> None:
        determinism, modules = get_exec().deterministic, [*body.layers.modules(), body.norm]
        if type(body).forward is not architecture.body.forward:
            raise CannotFuse(f"the model has a {type(body).__name__}")
        if get_parallel().tp_size * get_parallel().pp_size > 1:
            raise CannotFuse("the model is on several GPUs")
        if determinism.enable_deterministic_inference or determinism.rl_on_policy_target:
            raise CannotFuse("a small batch would round differently from a large one")
        if any("forward" in vars(module) for module in modules):
            raise CannotFuse("something wraps the model's layers, as offloading does")
        read = Reader(external)
        self.layers = [architecture.read_layer(read, layer) for layer in require_type(body.layers, torch.nn.ModuleList)]
        self.final_norm = read_norm(body.norm)
        self.hooks = [hooks for module in modules for hooks in (module._forward_hooks, module._forward_pre_hooks)]

        adapted = [linear for layer in self.layers for linear in layer.linears() if linear.wrapper]
        needed = OPS + REPLACED + (REPLACED_LORA if adapted else ())
        if other := next((op for op in needed if not _allows_fusing(op)), None):
            raise CannotFuse(f"{providers.choice(other).provider} serves {other}")
        self.lora_wrapper = adapted[0].wrapper if adapted else None  # any of them gives access to the batch's routing
        self.lora_token_limit = token_limit(max((linear.spec.rank for linear in adapted), default=0))
        # A batch with no adapter takes the same kernels as one with adapters, which halves the variants to compile.
        self.no_adapters = StaticRouting(TOKEN_LIMIT, 0, body.norm.weight.device).routing if adapted else None

    def routing(self) -> Routing | None:
        active = self.lora_wrapper and self.lora_wrapper.lora_active
        return self.lora_wrapper.lora_backend.routing if self.lora_wrapper and active else self.no_adapters

    def takes(self, tokens: int) -> bool:
        is_faster = tokens <= self.lora_token_limit or self.routing() is self.no_adapters
        return is_faster and not any(self.hooks)


@dataclass(frozen=True)
class Architecture:
    """One of SGLang's model classes, and how to read it."""

    body: Any  # the class that holds the decoder layers, such as LlamaModel
    read_layer: Callable[[Reader, Any], Layer]
    captured_layers: Callable[[Any], Container[int]]  # `listed_layers` or `marked_layers`

    def read_specs(self, layers: Layers) -> Iterator[Spec]:
        for body in layers.of(self.body):
            for external in dict.fromkeys(external_matmuls(body, tokens) for tokens in range(1, TOKEN_LIMIT + 1)):
                try:
                    model = FusedModel(self, body, external)
                except CannotFuse:
                    continue  # the first step logs the reason
                yield from step.specs(model.layers, model.final_norm, layers.dtype)

    def seam(self, signature: str, digest: str) -> Seam:
        def forward(
            unfused: Callable[..., Any],
            body: Any,
            input_ids: Tensor,
            positions: Tensor,
            forward_batch: Any,
            input_embeds: Tensor | None = None,
            *others: Any,
            **more: Any,
        ) -> Any:
            mode, tokens = forward_batch.forward_mode, positions.shape[-1]
            generates = not torch.compiler.is_compiling() and (mode.is_decode() or mode.is_target_verify())
            fusable = generates and 0 < tokens <= TOKEN_LIMIT and all(x is None for x in (*others, *more.values()))
            model = _model_for_tokens(self, body, tokens) if fusable else None
            if model is None or not model.takes(tokens):
                return unfused(body, input_ids, positions, forward_batch, input_embeds, *others, **more)
            x = body.embed_tokens(input_ids) if input_embeds is None else input_embeds
            hidden, captures = step.run(
                model.layers, model.final_norm, x, positions, forward_batch, model.routing(), self.captured_layers(body)
            )
            return (hidden, AuxHiddenStateList(captures)) if captures else hidden

        return Seam(
            f"{self.body.__module__}.{self.body.__name__}.forward",
            signature,
            "around",
            reason="Fuses across the boundaries of modules and layers, which halves the launches of a decode step.",
            until="SGLang lets a platform run a whole decode step.",
            hook=forward,
            serves="fused",
            digest=digest,
        )


@planned
def _model_for_tokens(architecture: Architecture, body: Any, tokens: int) -> FusedModel | None:
    return _model(architecture, body, external_matmuls(body, tokens))


@planned
def _model(architecture: Architecture, body: Any, external: frozenset[str]) -> FusedModel | None:
    try:
        return FusedModel(architecture, body, external)
    except CannotFuse as why:
        logger.info("sglang-xpu: decode steps are not fused, because %s.", why)
        return None
