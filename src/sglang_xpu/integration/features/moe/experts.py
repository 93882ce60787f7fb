"""The base class of the quant methods that compute a `FusedMoE` layer's experts with our op."""

import functools
from abc import abstractmethod
from types import SimpleNamespace
from typing import Any

import torch
from sglang.srt.layers.moe.moe_runner.base import DispatchMoeRunnerCore
from sglang.srt.layers.moe.moe_runner.runner import MoeRunner
from sglang.srt.layers.moe.token_dispatcher.standard import StandardCombineInput
from sglang.srt.layers.moe.utils import RegisteredMoeRunnerBackend
from sglang.srt.layers.quantization.base_config import FusedMoEMethodBase

from sglang_xpu import device
from sglang_xpu.integration.core import sglang_provider
from sglang_xpu.integration.core.seam import Seam, relies_on
from sglang_xpu.integration.features.moe import options
from sglang_xpu.ops.experts.layout import Hooks, Nonlinearity
from sglang_xpu.providers import serve
from sglang_xpu.weights.codec import Codec
from sglang_xpu.weights.weight import Segment

BACKEND = RegisteredMoeRunnerBackend("xpu")


class ExpertsMethod(FusedMoEMethodBase):
    """A subclass defines `create_weights`, `formats`, `weights` and, if it repacks, `process_weights_after_loading`.

    The spec of a loaded layer is read from `weights`. On the meta device nothing is loaded, so the spec is read from
    `formats`, and both matmuls are taken to have a bias if `layer.with_bias` is set.
    """

    @abstractmethod
    def formats(self, layer: Any) -> tuple[Codec, Codec]:
        """Returns the formats that gate_up and down will have once loaded, as far as the configuration shows."""

    @abstractmethod
    def weights(self, layer: Any) -> tuple[Segment, Segment]:
        """Returns this rank's shards of gate_up and down, with their biases. Every forward pass calls this.

        gate_up's rows keep the checkpoint's order (halves or alternate: `self.function.rows`). With tensor
        parallelism, down's bias is zero on every rank but the first.
        """

    def create_moe_runner(self, layer: Any, moe_runner_config: Any) -> None:
        if sglang_provider.left_to_sglang("experts"):
            raise ValueError(
                "SGLANG_XPU_PROVIDER leaves the experts to SGLang, which cannot read these quantised ones. "
                "Set experts=triton in it."
            )
        self.runner = MoeRunner(BACKEND, moe_runner_config)

    @functools.cached_property
    def function(self) -> Nonlinearity:
        """The activation function. It is read on first use, as a model may change the config after building a layer."""
        return options.nonlinearity(self.runner.config)

    def get_moe_quant_info(self, layer: Any, runner_backend: Any) -> Any:
        """Returns a placeholder. LoRA backends read only its device, when they allocate a graph's buffers."""
        return SimpleNamespace(w13_weight=torch.empty(0, device=device.current().kind))

    def apply(self, layer: Any, dispatch_output: Any, hooks: Hooks | None = None) -> StandardCombineInput:
        config, routing = layer.moe_runner_config, dispatch_output.topk_output
        x, routes, weights = dispatch_output.hidden_states, routing.topk_ids.int(), routing.topk_weights.float()
        if config.apply_router_weight_on_input:
            x, weights = x * weights.to(x.dtype), torch.ones_like(weights)
        scale = 1.0 if config.routed_scaling_factor is None else float(config.routed_scaling_factor)
        inputs = x.contiguous(), routes.contiguous(), weights.contiguous()
        return StandardCombineInput(serve("experts")(*inputs, *self.weights(layer), self.function, scale, hooks))


class RunnerCore(DispatchMoeRunnerCore):
    """Routes SGLang's LoRA wrapper to `apply`. The wrapper builds its own runner, and never calls the quant method."""

    runner_backend = BACKEND

    def run_from_dispatch(self, dispatch_output: Any, quant_info: Any, runner_config: Any, hooks: Any = None) -> Any:
        lora_hooks = Hooks(hooks.after_gate_up, hooks.after_down) if hooks and hooks.after_gate_up else None
        return runner_config.layer.quant_method.apply(runner_config.layer, dispatch_output, lora_hooks)


SEAMS = (
    Seam(
        "sglang.srt.layers.moe.moe_runner.runner.register_moe_runner_core",
        "backend_name, factory",
        "register",
        reason="Adds the runner through which LoRA reaches our experts.",
        until="Never: this is SGLang's registry.",
        hook=lambda register: register(BACKEND.value, RunnerCore),
    ),
    relies_on(
        "sglang.srt.layers.moe.moe_runner.base.MoeRunnerConfig",
        ", ".join(options.FIELDS),
        "We honour or refuse each field, and a new one could change the result.",
    ),
)
