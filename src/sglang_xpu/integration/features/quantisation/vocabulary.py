"""Chooses which of a built model's heads and embeddings are quantised, and replaces them with `VocabularyWeight`s."""

import contextvars
import dataclasses
import functools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from sglang.srt.configs.load_config import LoadFormat
from sglang.srt.layers.logits_processor import LogitsProcessor
from sglang.srt.layers.vocab_parallel_embedding import ParallelLMHead
from sglang.srt.runtime_context import get_exec, get_spec
from torch import Tensor
from torch.nn import Module

from sglang_xpu.integration.core import events, vocabulary
from sglang_xpu.integration.core.layers import Layers
from sglang_xpu.integration.core.seam import Seam
from sglang_xpu.integration.features.quantisation.config import Config
from sglang_xpu.integration.features.quantisation.vocabulary_weight import VocabularyWeight
from sglang_xpu.ops.core.spec import Spec
from sglang_xpu.ops.embedding.spec import QuantEmbedding
from sglang_xpu.ops.matmul.spec import QuantMatmul
from sglang_xpu.weights.codecs.plain import PLAIN
from sglang_xpu.weights.loading import placement
from sglang_xpu.weights.loading.placement import Placement, Shard
from sglang_xpu.weights.plan import Plan
from sglang_xpu.weights.readers import rounding

# While a quantised model is being built: the heads and embeddings that so far have the memory of one row.
_unallocated: contextvars.ContextVar[list[Tensor] | None] = contextvars.ContextVar("unallocated", default=None)


def _stays_in_16_bits(model: Module, model_config: Any) -> bool:
    """Returns whether this launch does things to the weights that only an ordinary tensor allows."""
    graph = get_exec().graph
    backends = graph.cuda_graph_config.prefill.backend, graph.cuda_graph_config.decode.backend
    compiled = graph.enable_torch_compile or "tc_piecewise" in backends
    reordered = hasattr(model, "assistant_config")  # Gemma 4's assistant permutes the rows of its own head
    draft = get_spec().speculative_draft_model_path
    overwritten = bool(draft) and Path(draft, "mask_embedding.pt").exists()  # DFlash writes it into the embedding
    # DiffusionGemma's sampler hands the embedding to kernels of its own.
    return compiled or reordered or overwritten or "DiffusionGemma" in model_config.hf_config.architectures[0]


def _placement(weight: Tensor, holders: vocabulary.Holders, plan: Plan, is_head: bool) -> Placement:
    if plan.rounds:
        scheme = rounding.HEAD if is_head else None
    else:  # a tied head is loaded from the embedding's tensors
        embeddings = [name for name, module in holders.items() if not vocabulary.is_head(name, module)]
        scheme = next(filter(None, map(plan.if_stored, embeddings or holders)), None)
    return placement.common([scheme], Shard(weight.shape[1], weight.shape[1], weight.dtype))


def _start_building(model_config: Any) -> None:
    _unallocated.set([] if model_config.quantization and not model_config.is_draft_model else None)


def _create_one_row(method: Any, layer: Any, inputs: int, outputs: list[int], *args: Any, **kwargs: Any) -> Any:
    return None if _unallocated.get() is None else ((method, layer, inputs, [1], *args), kwargs)


def _repeat_that_row(result: None, method: Any, layer: Any, *args: Any, **kwargs: Any) -> None:
    """Expands the one row to the weight's shape, with a stride of 0. `_allocate` then gives it real memory."""
    if (unallocated := _unallocated.get()) is not None:
        layer.weight.data = layer.weight.data.expand(layer.num_embeddings_per_partition, -1)
        unallocated.append(layer.weight)


def _allocate(build: events.Build) -> None:
    model, model_config, load_config, config = build
    unallocated = _unallocated.get() or []
    _unallocated.set(None)
    if isinstance(config, Config) and not _stays_in_16_bits(model, model_config):
        heads = set(vocabulary.heads(model)) if model_config.is_generation else set()
        for weight, holders in vocabulary.weights(model).items():
            held = _placement(weight, holders, config.plan, weight in heads)
            if held.codec != PLAIN:
                dummy = load_config.load_format == LoadFormat.DUMMY
                _replace(model, weight, next(iter(holders)), held, config.plan.rounds, dummy)
    for weight in unallocated:  # this allocates those that stay in 16 bits; the replaced ones have no elements
        weight.data = torch.empty_like(weight, memory_format=torch.contiguous_format)


def _replace(model: Module, weight: Tensor, label: str, held: Placement, rounds: bool, dummy: bool) -> None:
    """Gives every module that holds `weight` one quantised weight in its place."""
    if dummy:  # a random order would not be a permutation
        held = held._replace(codec=dataclasses.replace(held.codec, ordered=False))
    allocate = functools.partial(VocabularyWeight.allocate, label, tuple(weight.shape), held, weight.dtype, rounds)
    if "xpu_allocate" in vars(weight):  # a draft's, which `borrowed_vocabulary` allocates unless it is borrowed
        vars(weight)["xpu_allocate"] = allocate
        return
    weight.data = weight.new_empty(0)  # a torch.nn.Embedding has memory, which is freed first
    with torch.device(weight.device):
        quantised = allocate()
    vars(quantised).update(vars(weight))  # its weight_loader, and the attributes which that reads
    if dummy:
        quantised.stored.slot.dummy = True
        quantised.stored.slot.finish_loading()
    for module in model.modules():
        if module._parameters.get("weight") is weight:
            module.weight = quantised


def _finish_loading(result: None, model: Module, target_device: Any) -> None:
    for weight in vocabulary.weights(model):
        if isinstance(weight, VocabularyWeight):
            weight.stored.slot.finish_loading()


def read_specs(layers: Layers) -> Iterator[Spec]:
    in_float32 = any(each.use_fp32_lm_head or each.use_fp32_lm_head_output for each in layers.of(LogitsProcessor))
    heads = set(vocabulary.heads(layers.model)) if layers.config.is_generation else set()
    for weight, holders in vocabulary.weights(layers.model).items():
        if not isinstance(weight, VocabularyWeight):
            continue
        segment = weight.segment
        if not all(isinstance(module, ParallelLMHead) for module in holders.values()):
            yield QuantEmbedding(weight.dtype, segment.outputs, segment.columns, segment.codec)
        if weight in heads:
            yield QuantMatmul(weight.dtype, segment.outputs, segment.columns, segment.codec)
            if in_float32 and weight.dtype != torch.float32:
                codec = segment.codec if segment.codec.scale_dtype else segment.codec.with_scales_in(weight.dtype)
                yield QuantMatmul(torch.float32, segment.outputs, segment.columns, codec)


CREATE = "sglang.srt.layers.quantization.unquant.UnquantizedEmbeddingMethod.create_weights"
UNTIL = "Models build, tie and share their heads and embeddings through a quantisation method."

SEAMS = (
    events.BEFORE_BUILD.subscribe(
        _start_building,
        reason="Marks the build of a quantised model, whose head may never be allocated in 16 bits.",
        until=UNTIL,
        serves="quant",
    ),
    Seam(
        CREATE,
        None,
        "before",
        reason="Only the built model shows which weights are tied, so their memory waits until then.",
        until=UNTIL,
        hook=_create_one_row,
        serves="quant",
    ),
    Seam(
        CREATE,
        None,
        "after",
        reason="A model may read the shape of such a weight while it is built.",
        until=UNTIL,
        hook=_repeat_that_row,
        serves="quant",
    ),
    events.AFTER_BUILD.subscribe(
        _allocate,
        reason="Many models give their head or embedding no quantisation config, or tie them by assigning `weight`.",
        until=UNTIL,
        serves="quant",
    ),
    Seam(
        "sglang.srt.model_loader.loader.DefaultModelLoader.postprocess_weights",
        "model, target_device",
        "after",
        reason="These layers have no quantisation method of ours, which would be told that the load has ended.",
        until=UNTIL,
        hook=_finish_loading,
        serves="quant",
    ),
)
