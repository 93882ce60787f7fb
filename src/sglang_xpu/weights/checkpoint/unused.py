"""Decides which of the tensors that a loader skipped are harmless, and which should have been loaded."""

import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from sglang_xpu.weights.plan import TOWERS

# Older checkpoints store tables that a model computes for itself, and statistics from training or calibration.
COMPUTED = re.compile(
    r"(inv_freq|cos_cached|sin_cached|\b(rotary_emb|rope)\.\w+|\bposition_ids|\bg_idx)$"
    r"|\b((attn|attention)\.bias|masked_bias|causal_mask|scale_attn)$"
    r"|\b(num_batches_tracked|tokens_per_expert|_extra_state)$"
)
# Names of image and audio modules. This also matches Phi-4's LoRA weights for them, inside its layers.
MEDIA = re.compile(rf"{TOWERS.pattern}|image|speech")
OPTIONAL = re.compile(rf"{MEDIA.pattern}|pooler|\bmtp|\bembed_tokens_extend\b")  # modules that a launch may leave out
DRAFT_MODULES = ("eh_proj", "enorm", "hnorm", "shared_head")  # these mark an MTP draft, stored as an extra layer


class ModelPartition(NamedTuple):
    """The part of the model that this rank holds."""

    depth: int  # the number of the language model's layers, over all pipeline stages
    all_layers: bool  # false under pipeline parallelism
    all_experts: bool  # false under expert parallelism
    extra_layers: int  # the number of layers beyond `depth` that the checkpoint may have


def unexpected(unused: Iterable[str], used: Iterable[str], partition: ModelPartition) -> Iterator[str]:
    """Yields the unused tensors that belong to the language model, and so should have been loaded.

    A module outside the language model, such as a head for another task, cannot change its answers.
    """
    unused = list(unused)
    loaded = {prefix for name in used for prefix in _prefixes(name)[:-1]}
    layer_lists = _layer_lists(loaded, partition.depth)
    backbones = {layer_list.rpartition(".")[0] for layer_list in layer_lists} - {""}  # such as "model"
    drafts = {layer for name in unused for layer in _prefixes(name) if _next_word(name, layer) in DRAFT_MODULES}
    for name in unused:
        if COMPUTED.search(name) or OPTIONAL.search(name):
            continue
        parents = _prefixes(name)[:-1]
        nearest = next((prefix for prefix in reversed(parents) if prefix in loaded), "")
        word = _next_word(name, nearest)
        if word.isdigit() and nearest in layer_lists:  # a whole layer was skipped
            is_unexpected = int(word) >= partition.depth + partition.extra_layers and f"{nearest}.{word}" not in drafts
        elif not partition.all_experts and re.search(r"experts\.\d+\.", name):
            is_unexpected = False
        elif re.search(r"\b\d+\b", nearest) or ".lora_" in name:  # part of a loaded layer, or an unmerged adapter
            is_unexpected = True
        else:  # outside the layers, it must be in a backbone or a loaded module, and no other stage may need it
            is_unexpected = partition.all_layers and nearest in (*backbones, *parents[-1:])
        if is_unexpected:
            yield name


def _layer_lists(loaded: set[str], depth: int) -> set[str]:
    """Returns the loaded ModuleLists that may be the model's layers: not nested, and with `depth - 1` as last index."""
    parents = {module.rpartition(".")[0] for module in loaded if module.rpartition(".")[2] == str(depth - 1)}
    return {parent for parent in parents if not (re.search(r"\b\d+\b", parent) or f"{parent}.{depth}" in loaded)}


def _prefixes(name: str) -> list[str]:
    words = name.split(".")
    return [".".join(words[: count + 1]) for count in range(len(words))]


def _next_word(name: str, prefix: str) -> str:
    return name.removeprefix(prefix).lstrip(".").partition(".")[0]
