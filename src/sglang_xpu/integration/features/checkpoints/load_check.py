"""Compares the audit of one load with what the model requires, and describes each fault for the user."""

import logging
import math
import re
from collections.abc import Iterator
from typing import Any

import torch
from sglang.srt.layers.moe.fused_moe_triton.layer import FusedMoE
from sglang.srt.layers.vocab_parallel_embedding import VocabParallelEmbedding
from sglang.srt.runtime_context import get_model, get_parallel
from torch import Tensor

from sglang_xpu.integration.features.checkpoints.needs import Requirements
from sglang_xpu.integration.features.quantisation.vocabulary_weight import VocabularyWeight
from sglang_xpu.weights.checkpoint import unused
from sglang_xpu.weights.checkpoint.audit import Audit, Source, Target
from sglang_xpu.weights.loading.slot import Slot
from sglang_xpu.weights.loading.window import Window
from sglang_xpu.weights.plan import MERGED
from sglang_xpu.weights.refusal import summarise_names

logger = logging.getLogger(__name__)

# The load formats whose tensors stay valid after the load. Others reuse a tensor's memory for the next tensor.
MEMORY_MAPPED_FORMATS = ("auto", "safetensors", "pt", "mistral")
HEAD = re.compile(r"\blm_head\.weight$")
UNTIE = """--json-model-override-args '{"tie_word_embeddings": false}'"""


def slots_of(module: Any) -> Iterator[Slot]:
    """Yields a layer's quantised weights. A LoRA wrapper has its layer's `quant_method` too, and yields nothing."""
    return (slot for slot in getattr(getattr(module, "quant_method", None), "slots", ()) if slot.layer is module)


class LoadCheck:
    """The check of one load. A source is a checkpoint's tensor, and a target is a model's parameter or buffer."""

    def __init__(self, model: Any, config: Any, update: bool) -> None:
        """Call this before the load. With `update`, the load may leave parameters as they are."""
        self.model, self.config, self.update, self.audit = model, config, update, Audit()
        self.owners: dict[Target, Any] = {}  # the module that holds each target
        self.buffers: set[Target] = set()
        self.zero_biases: set[str] = set()
        self.vocab_weights: dict[str, Tensor] = {}  # the checkpoint's embedding and lm_head, kept for `_clashes`
        seen = set()
        for prefix, module in model.named_modules():
            windows = {slot.name: slot.window() for slot in slots_of(module)}
            for name, tensor in (*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)):
                if tensor.numel() and id(tensor) not in seen:
                    seen.add(id(tensor))
                    if isinstance(tensor, VocabularyWeight):
                        windows[name] = tensor.stored.slot.window()
                    # SGLang pads an undersized expert with zeros, which must not count as loaded.
                    may_pad = not isinstance(module, FusedMoE)
                    target = self.audit.add_target(_join(prefix, name), windows.get(name, tensor), may_pad)
                    self.owners[target] = module
                    if not isinstance(tensor, torch.nn.Parameter):
                        self.buffers.add(target)

    def receive(self, name: str, tensor: Tensor) -> Tensor:
        """Records one of the checkpoint's tensors, and returns the tensor to hand to the model."""
        if not isinstance(tensor, Window):
            if name.endswith(".bias") and tensor.ndim == 1 and not tensor.any():
                self.zero_biases.add(name)  # GPTQ tools write one for a layer that has none
            is_vocab_weight = tensor.shape == (self.config.vocab_size, self.config.hidden_size)
            if is_vocab_weight and get_model().load_format in MEMORY_MAPPED_FORMATS:
                self.vocab_weights[name] = tensor
        return self.audit.add_source(name, tensor)

    def faults(self) -> list[str]:
        """Returns a sentence for each kind of fault that the load had. Call this after the load."""
        self._record_assignments()
        used = [source.name for source in self.audit.sources if source.reads]
        skipped = sorted({source.name for source in self.audit.sources} - {*used} - self.zero_biases)
        requirements = Requirements(self.model, self.config, self.audit.targets, self.buffers)
        unfilled = [] if self.update else [target for target in self.audit.targets if not requirements.are_met(target)]
        missing = [name for target in unfilled for name in self._missing_names(target)]
        unexpected = list(unused.unexpected(skipped, used, self._partition())) if used else skipped
        if self.config.is_draft_model:  # a draft may read the main model's checkpoint, and cannot change an answer
            unexpected = []
        faults = [*self._shape_faults(), *self._clashes(used)]
        if missing:
            towers = self.config.is_multimodal and all(unused.MEDIA.search(name) for name in missing)
            advice = " --disable-multimodal serves text without that tower." if towers else ""
            faults.append(f"{summarise_names(missing)} {'is' if len(missing) == 1 else 'are'} missing.{advice}")
        if unexpected:
            faults.append(f"the model has no place for {summarise_names(unexpected)}.")
        elif others := self._unused_modules(skipped):
            if faults:
                faults.append(f"the model did not use {summarise_names(others)}.")
            else:
                logger.info("sglang-xpu: the model does not use the checkpoint's %s.", summarise_names(others))
        return faults

    def _record_assignments(self) -> None:
        """Records the parameters that the model filled by assigning a tensor or by tying, and not by a copy."""
        targets = {target.name: target for target in self.owners}
        for prefix, module in self.model.named_modules():
            held = {**vars(module), **module._parameters, **module._buffers}
            for name, tensor in held.items():
                if isinstance(tensor, Tensor):
                    self.audit.note_kept(tensor, targets.pop(_join(prefix, name), None))
        for target in targets.values():  # the model has dropped it
            target.replaced = True

    def _partition(self) -> unused.ModelPartition:
        text, parallel = self.config.hf_text_config, get_parallel()
        extra_layers = getattr(text, "num_nextn_predict_layers", 0) or 0
        if "num_hidden_layers" in str(self.config.model_override_args):  # the user asks for only the first layers
            extra_layers = len(self.audit.sources)  # no checkpoint has more layers than tensors
        depth = getattr(text, "num_hidden_layers", self.config.num_hidden_layers)
        return unused.ModelPartition(depth, parallel.pp_size == 1, parallel.moe_ep_size == 1, extra_layers)

    def _unused_modules(self, skipped: list[str]) -> list[str]:
        """Returns the skipped tensors that are worth reporting. A draft, or a rank with part of the model, has none."""
        partition = self._partition()
        if self.config.is_draft_model or not (partition.all_layers and partition.all_experts):
            return []
        return [name for name in skipped if not unused.COMPUTED.search(name)]

    def _missing_names(self, target: Target) -> list[str]:
        """Returns the checkpoint's names for the parts of this target that were not filled."""
        module, (prefix, _, kind) = self.owners[target], target.name.rpartition(".")
        if isinstance(module, FusedMoE) and kind in ("w13_weight", "w2_weight"):
            parts = ["down"] if kind == "w2_weight" else ["gate", "up"] if module.moe_runner_config.is_gated else ["up"]
            first = module.moe_ep_rank * module.num_local_experts
            return [
                f"{prefix}.{first + number}.{part}_proj.weight"
                for number, expert in enumerate(target.meta)
                for part, rows in zip(parts, expert.chunk(len(parts)), strict=True)
                if not target.coverage.of(rows).all()
            ]
        arrived = [source.name for source in self.audit.sources if source.target is target]
        outer, _, layer = prefix.rpartition(".")
        loaded_parts = {name.split(".")[-2] for name in arrived if "." in name}
        if layer in MERGED and loaded_parts < set(MERGED[layer]):
            return [_join(outer, f"{part}.{kind}") for part in MERGED[layer] if part not in loaded_parts]
        return [f"part of {target.name} (the rest is {summarise_names(arrived)})" if arrived else target.name]

    def _shape_faults(self) -> Iterator[str]:
        """Describes the first tensor of the wrong shape. SGLang's loaders silently cut or pad such a tensor."""
        for source in self.audit.sources:
            if source.target and not self._may_be_resized(source):
                cut = source.elements_read * get_parallel().tp_size < math.prod(source.shape)
                if cut or source.padded:
                    yield f"{source.name} has the shape {list(source.shape)}, which does not fit config.json."
                    return

    def _may_be_resized(self, source: Source) -> bool:
        """SGLang pads the vocabulary on purpose, and also the heads and widths of some vision towers."""
        assert source.target
        return isinstance(self.owners[source.target], VocabParallelEmbedding) or bool(unused.MEDIA.search(source.name))

    def _clashes(self, used: list[str]) -> Iterator[str]:
        """Describes the first pair of different tensors that were loaded into the same parameter."""
        if self.config.is_draft_model:
            return
        pairs = [(first.name, second.name) for first, second in self.audit.clashes]
        head = next(filter(HEAD.search, self.vocab_weights), None)
        if head and head not in used and self.config.is_generation and get_parallel().pp_group.is_last_rank:
            # SGLang has tied lm_head to the embedding. transformers would not, if the checkpoint's two differ.
            embedding = next((name for name in self.vocab_weights if name in used), None)
            if embedding and not _equal(self.vocab_weights[head], self.vocab_weights[embedding], self.config.dtype):
                pairs.append((embedding, head))
        for first, second in pairs[:1]:
            advice = f" {UNTIE} serves each in its own place." if HEAD.search(first) or HEAD.search(second) else ""
            yield f"{first} and {second} fill the same parameter, with different values.{advice}"


def _equal(first: Tensor, second: Tensor, dtype: torch.dtype) -> bool:
    pairs = zip(first.split(256), second.split(256), strict=True)  # a few rows at a time, to save memory
    return all(torch.equal(one.to(dtype), other.to(dtype)) for one, other in pairs)


def _join(prefix: str, name: str) -> str:
    return f"{prefix}.{name}" if prefix else name
