"""Wraps a model's `load_weights`, to check the checkpoint and to hide quantisation from the model.

The model's own `load_weights` sees each quantised weight as a 16-bit tensor without data (a `Window`).
"""

import contextlib
import logging
import traceback
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from sglang.srt.configs.load_config import LoadFormat
from torch import Tensor

from sglang_xpu import settings
from sglang_xpu.integration.core import events
from sglang_xpu.integration.core.seam import Seam
from sglang_xpu.integration.features.checkpoints.kv_scales import KvScales
from sglang_xpu.integration.features.checkpoints.load_check import LoadCheck, slots_of
from sglang_xpu.weights.checkpoint.audit import unwatched
from sglang_xpu.weights.loading import stacking, stream
from sglang_xpu.weights.loading.window import Window
from sglang_xpu.weights.matrix import Matrix
from sglang_xpu.weights.plan import Plan
from sglang_xpu.weights.refusal import Refusal, summarise_names

logger = logging.getLogger(__name__)

Tensors = Iterable[tuple[str, Tensor]]


class Loader:
    """A callable that replaces one model's `load_weights`, and calls the original."""

    def __init__(self, model: Any, config: Any, quant_config: Any, dummy: bool) -> None:
        self.model, self.config, self.load = model, config, model.load_weights
        self.plan: Plan | None = getattr(quant_config, "plan", None)  # None unless we serve the quantisation
        self.plain = self.plan.rounds if self.plan else quant_config is None  # whether the files are unquantised
        self.filled = dummy  # whether the model has weights, so that the next load is an update
        self.from_files = False  # whether the present load reads a checkpoint. Other updates are not audited.

    def __call__(self, weights: Tensors, *args: Any, **kwargs: Any) -> Any:
        scales, uses = KvScales(), dict[str, set[str]]()
        if self.plan or (self.plain and self.from_files):
            weights = self._as_16_bit_tensors(scales.extract(weights), uses)
        with contextlib.ExitStack() as stack:
            for module in self.model.modules():
                for slot in slots_of(module):
                    stack.enter_context(slot.as_one_parameter())
            if not self.from_files:
                return self.load(weights, *args, **kwargs)
            check = LoadCheck(self.model, self.config, update=self.filled)
            result = self._audited(check, weights, *args, **kwargs)
            _refuse(check.faults())
        if not self.filled:  # an update keeps the first KV scales, as captured graphs hold them
            scales.apply(self.model, self.config, check.audit.sources)
        self.filled = True
        if dequantised := [name for name, read in uses.items() if "values" in read]:
            logger.warning(
                "sglang-xpu: %s are quantised in the checkpoint but take 16 bits here. The model reads their weights "
                "itself, or they are experts whose formats differ within a layer.",
                summarise_names(dequantised),
            )
        return result

    def _as_16_bit_tensors(self, weights: Tensors, uses: dict[str, set[str]]) -> Iterator[tuple[str, Tensor]]:
        """Yields the checkpoint's tensors, with each quantised module's tensors combined into one `Window`.

        Fills `uses` with whether the model read each quantised module's "codes", or its dequantised "values".
        """
        items: stacking.Items
        if self.plan and not self.plain:
            items = stream.gather(self.plan, weights)
        else:
            items = stream.require_plain(weights, rounds=self.plan is not None)
        gpt_oss = self.config.hf_text_config.model_type == "gpt_oss"
        if gpt_oss:
            items = stacking.stack_experts(items, self.config.hf_text_config.num_local_experts)
        for name, item in items:
            if isinstance(item, Matrix):
                uses[item.name], window = item.uses, Window.whole(item, item.shape, self.config.dtype)
                item = window.transpose(1, 2) if item.experts and gpt_oss else window  # gpt-oss's 16-bit layout
            yield name, item

    def _audited(self, check: LoadCheck, weights: Tensors, *args: Any, **kwargs: Any) -> Any:
        """Runs the model's `load_weights` under the audit, and names the tensor at fault if it raises."""

        def recorded() -> Iterator[tuple[str, Tensor]]:
            remaining = iter(weights)
            while True:
                with unwatched():
                    if (item := next(remaining, None)) is None:
                        return
                    item = item[0], check.receive(*item)
                yield item

        try:
            with check.audit.watching():
                return self.load(recorded(), *args, **kwargs)
        except (Refusal, torch.OutOfMemoryError):
            raise
        except (AssertionError, AttributeError, LookupError, RuntimeError, ValueError) as error:
            if not check.audit.sources:
                raise
            source = _source_being_loaded(check, error) or check.audit.sources[-1]
            raise Refusal(
                f"SGLang stopped at {source.name}, of shape {list(source.shape)}, with {error!r}. Either the model "
                "has no place for that tensor, or its shape does not fit config.json."
            ) from error


def _source_being_loaded(check: LoadCheck, error: Exception) -> Any:
    """Finds in the traceback which tensor was being loaded. Some models read all tensors before they place any."""
    for frame, _ in reversed(list(traceback.walk_tb(error.__traceback__))):
        tensor = frame.f_locals.get("loaded_weight")
        if isinstance(tensor, Tensor) and (source := check.audit.source_of(tensor)):
            return source
    return None


def _refuse(faults: list[str]) -> None:
    if not faults:
        return
    text = " Also, ".join(faults)
    if not settings.insists():
        raise Refusal(f"{text} If you know that the checkpoint is sound, SGLANG_XPU_INSIST=1 serves it regardless.")
    logger.warning("sglang-xpu: %s It is served because SGLANG_XPU_INSIST is set.", text)


def _wrap_load_weights(build: events.Build) -> None:
    model, model_config, load_config, quant_config = build
    if hasattr(model, "load_weights"):
        model.load_weights = Loader(model, model_config, quant_config, load_config.load_format == LoadFormat.DUMMY)


def _load_from_files(load: Callable[..., None], model: Any, *args: Any, **kwargs: Any) -> None:
    loader = model.load_weights
    if not isinstance(loader, Loader):
        return load(model, *args, **kwargs)
    loader.from_files = True
    try:
        return load(model, *args, **kwargs)
    finally:
        loader.from_files = False


UNTIL = "SGLang checks that each parameter is loaded, and lets a quantisation config see the tensors first."

SEAMS = (
    events.AFTER_BUILD.subscribe(
        _wrap_load_weights,
        reason="Models skip tensors that they do not know, and each routes quantised tensors in its own way.",
        until=UNTIL,
    ),
    Seam(
        "sglang.srt.model_loader.loader.DefaultModelLoader.load_weights_only",
        "model, weights, target_device, validate_complete",
        "around",
        reason="Tells the load of a checkpoint from an update of a few tensors.",
        until=UNTIL,
        hook=_load_from_files,
    ),
)
