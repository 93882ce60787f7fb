"""Compares each layer's table of cosines and sines with transformers', and replaces one that differs.

That one rule covers every parameter of every kind of rope, whichever SGLang ignores or reads from the wrong place.
"""

import collections
import copy
import logging
from typing import Any

import torch
from sglang.srt.layers.radix_attention import RadixAttention
from sglang.srt.layers.rotary_embedding.base import RotaryEmbedding

from sglang_xpu.integration.core import meaning
from sglang_xpu.integration.core.feature import Launch
from sglang_xpu.integration.core.seam import Seam
from sglang_xpu.integration.fixes.rope import long, reference

logger = logging.getLogger(__name__)

# SGLang's classes whose table has one row for each position, and nothing else in it.
PLAIN = ("", "LinearScaling", "DynamicNTKScaling", "Llama3", "YaRNScaling", "DeepseekScaling", "Gemma4", "M")
CLASSES = {f"{name}RotaryEmbedding" for name in (*PLAIN, "YaRNScalingM")}


def resolve_arguments(launch: Launch) -> None:
    """Past the model's own length, dynamic rope changes with every token, which no cache of keys can follow."""
    meant = meaning.of(launch.model)
    rope = getattr(meant, "rope_parameters", None) or {}
    if rope.get("rope_type") != "dynamic" or "alpha" in rope:
        return
    if (most := meant.max_position_embeddings) < (launch.args.context_length or 0):
        raise ValueError(
            f'sglang-xpu: this model\'s rope_type is "dynamic", which SGLang cannot follow past '
            f"max_position_embeddings. Pass --context-length {most} or less."
        )
    if most < launch.model.context_len:
        logger.warning('sglang-xpu: the context is %d tokens, since past that rope_type "dynamic" is not served.', most)
        launch.args.context_length = launch.model.context_len = most


def _places(model: Any) -> list[tuple[Any, str, int]]:
    """Each child of a module that holds an attention layer: that module, the child's name, and the layer's number."""
    found = []
    for block in model.modules():
        if layers := [child for child in block.children() if isinstance(child, RadixAttention)]:
            found += [(block, name, layers[0].layer_id) for name, _ in block.named_children()]
    return found


def _differs(rope: Any, turns: reference.Turns) -> bool:
    table = rope.cos_sin_cache
    positions = torch.tensor([1, 10, 100, 1000, 10_000]).clamp(max=len(table) - 1)
    rounding = 2 * torch.finfo(table.dtype).eps + 1e-6 * positions[:, None]
    return bool(((table[positions.to(table.device)].cpu() - turns.table(positions)).abs() > rounding).any())


def _mend(result: None, model: Any, model_config: Any) -> None:
    if model_config.is_draft_model:  # its layers have other numbers, and it cannot make an answer wrong
        return
    meant, places = meaning.of(model_config), _places(model)
    wanted, by_kind = reference.turns(meant), collections.defaultdict(list)
    for block, name, layer in places:
        rope = getattr(block, name)
        if wanted and type(rope).__name__ in CLASSES and isinstance(rope, RotaryEmbedding):
            by_kind[None if None in wanted else meant.layer_types[layer]].append((block, name))
    for kind in by_kind.keys() & wanted.keys():
        rope, *others = {getattr(*place) for place in by_kind[kind]}
        # Several tables for one kind of layer, or another width, mean a rule of the model's own.
        if others or rope.rotary_dim != 2 * len(wanted[kind].frequencies) or not _differs(rope, wanted[kind]):
            continue
        logger.info("sglang-xpu: SGLang misreads this model's rope_parameters, so rope follows transformers instead.")
        mended, table = copy.deepcopy(rope), rope.cos_sin_cache  # other layers, and other models, may share it
        mended.cos_sin_cache = wanted[kind].table(torch.arange(len(table))).to(table)
        for block, name in by_kind[kind]:
            setattr(block, name, mended)
    long.replace(places, model_config, wanted.get(None))  # last, as what it makes looks like a plain rope


SEAMS = (
    Seam(
        "sglang.srt.model_executor.model_runner_components.load_model_utils.reserve_rope_cache_for_long_sequences",
        "model, model_config",
        "after",
        reason="SGLang ignores or misreads several of rope's parameters. Its tables are final only after this.",
        until="SGLang builds its tables from transformers' frequencies.",
        hook=_mend,
    ),
)
