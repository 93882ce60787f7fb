"""Prepares each worker: sets up Triton before the model loads, and then runs the self-check and loads the kernels."""

import functools
import logging
from collections.abc import Callable
from typing import Any

from sglang_xpu import device, ops
from sglang_xpu.integration.core.feature import Feature, Launch
from sglang_xpu.integration.core.seam import Seam
from sglang_xpu.integration.features.attention import sglang_ops
from sglang_xpu.ops.core import invariance
from sglang_xpu.ops.core.spec import Specs
from sglang_xpu.providers import by_rows, selfcheck, tuned, warm_up

logger = logging.getLogger("sglang_xpu")

FEATURE = Feature("the self-check")


def _check(read_specs: Callable[[], Specs], checked: Specs) -> Specs:
    """Runs the self-check until the specs are those that it has checked. A change of provider can change them."""
    while checked != (specs := read_specs()):
        selfcheck.ensure(specs, ops.declared(), functools.partial(sglang_ops.suite, specs))
        checked = specs
    return checked


def _check_and_warm_up(result: None, runner: Any) -> None:
    from sglang.srt.model_executor.cuda_graph_config import Backend
    from sglang.srt.runtime_context import get_exec

    from sglang_xpu.integration.core import ledger
    from sglang_xpu.integration.core.layers import Layers

    if runner.is_draft_worker:  # the launcher checked only the target model's configuration
        launch = Launch(runner.server_args, runner.model_config, runner.model)
        ledger.of_language_models().require(launch, warn=False)
    invariance.want(get_exec().deterministic.enable_deterministic_inference)
    layers = Layers(runner.model, runner.model_config, runner.lora_manager)
    if not runner.is_draft_worker:  # a draft keeps the tuned tiles of the target model, whose process it shares
        tuned.apply((layers.model_sizes(),))
    specs = _check(layers.specs, checked=())
    by_rows.choose(layers.specs, graphs=get_exec().graph.cuda_graph_config.decode.backend != Backend.DISABLED)
    specs = _check(layers.specs, checked=specs)
    logger.info("sglang-xpu: compiling and loading the kernels...")
    warm_up.load_kernels(specs)


SEAMS = (
    Seam(
        "sglang.srt.model_executor.model_runner.ModelRunner.load_model",
        "self",
        "before",
        reason="An old driver miscompiles masked loads, SGLang's too. The worker has compiled nothing yet.",
        until="Intel's Triton avoids predicated loads on those drivers.",
        hook=lambda runner: device.avoid_miscompiles(),
    ),
    Seam(
        "sglang.srt.model_executor.model_runner.ModelRunner._prepare_loaded_model",
        "self",
        "after",
        reason="Runs the self-check when the LoRA pool's rank is known, and the KV cache has not yet filled the GPU.",
        until="A platform is told when a model and its LoRA pool are ready.",
        hook=_check_and_warm_up,
    ),
)
