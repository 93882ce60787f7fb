"""The quant method of a FusedMoE layer whose experts our op computes."""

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
from sglang_xpu.integration.features.experts import options
from sglang_xpu.ops.experts.layout import Hooks, Nonlinearity
from sglang_xpu.ops.quant.layout import Format, Weight
from sglang_xpu.providers import serve

BACKEND = RegisteredMoeRunnerBackend("xpu")


class ExpertsMethod(FusedMoEMethodBase):
    """A subclass supplies `create_weights`, `formats` and `weights`, and `process_weights_after_loading` if it repacks.

    A loaded layer's spec is read from `weights`. On the meta device nothing is loaded or processed, so there the spec
    is read from `formats`, with a bias on both products if `layer.with_bias`.
    """

    @abstractmethod
    def formats(self, layer: Any) -> tuple[Format, Format]:
        """What gate_up and down will be once they are loaded, as far as the configuration tells."""

    @abstractmethod
    def weights(self, layer: Any) -> tuple[Weight, Weight]:
        """This GPU's gate_up and down, with their biases. It is called in every forward pass.

        The rows of gate_up keep the checkpoint's order, which `function.rows` names. With tensor parallelism, down's
        bias is zero on every rank but the first.
        """

    def create_moe_runner(self, layer: Any, moe_runner_config: Any) -> None:
        if sglang_provider.keeps("experts"):
            raise ValueError(
                "SGLANG_XPU_PROVIDER leaves the experts to SGLang, which cannot read these quantised ones. "
                "Set experts=triton in it."
            )
        self.runner = MoeRunner(BACKEND, moe_runner_config)

    @functools.cached_property
    def function(self) -> Nonlinearity:
        """Read late, as a model may change the configuration after it has built the layer."""
        return options.nonlinearity(self.runner.config)

    def get_moe_quant_info(self, layer: Any, runner_backend: Any) -> Any:
        """LoRA's back ends read only a device from it, when they make the buffers of a graph."""
        return SimpleNamespace(w13_weight=torch.empty(0, device=device.current().kind))

    def apply(self, layer: Any, dispatch_output: Any, hooks: Hooks | None = None) -> StandardCombineInput:
        config, chosen = layer.moe_runner_config, dispatch_output.topk_output
        x, routes, shares = dispatch_output.hidden_states, chosen.topk_ids.int(), chosen.topk_weights.float()
        if config.apply_router_weight_on_input:
            x, shares = x * shares.to(x.dtype), torch.ones_like(shares)
        scale = 1.0 if config.routed_scaling_factor is None else float(config.routed_scaling_factor)
        inputs = x.contiguous(), routes.contiguous(), shares.contiguous()
        return StandardCombineInput(serve("experts")(*inputs, *self.weights(layer), self.function, scale, hooks))


class Core(DispatchMoeRunnerCore):
    """LoRA's wrapper never calls `apply`. It builds a second runner of the layer's kind, which gets this core."""

    runner_backend = BACKEND

    def run_from_dispatch(self, dispatch_output: Any, quant_info: Any, runner_config: Any, hooks: Any = None) -> Any:
        ours = Hooks(hooks.after_gate_up, hooks.after_down) if hooks and hooks.after_gate_up else None
        return runner_config.layer.quant_method.apply(runner_config.layer, dispatch_output, ours)


SEAMS = (
    Seam(
        "sglang.srt.layers.moe.moe_runner.runner.register_moe_runner_core",
        "backend_name, factory",
        "register",
        reason="Adds the runner through which LoRA reaches our experts.",
        until="Never: this is SGLang's registry.",
        hook=lambda register: register(BACKEND.value, Core),
    ),
    relies_on(
        "sglang.srt.layers.moe.moe_runner.base.MoeRunnerConfig",
        ", ".join(options.FIELDS),
        "We honour or refuse each field, and a new one could change the result.",
    ),
)
