"""Our QuantizationConfig, which replaces SGLang's for every format that we read."""

from collections.abc import Iterable
from typing import Any

import torch
from sglang.srt.layers.linear import LinearBase
from sglang.srt.layers.moe.fused_moe_triton.layer import FusedMoE
from sglang.srt.layers.quantization.base_config import QuantizationConfig
from sglang.srt.layers.quantization.unquant import UnquantizedLinearMethod

from sglang_xpu.integration.core.seam import Seam
from sglang_xpu.integration.features.quantisation import experts, linear
from sglang_xpu.weights import readers
from sglang_xpu.weights.plan import Plan
from sglang_xpu.weights.readers import rounding
from sglang_xpu.weights.refusal import Refusal

# Other values that SGLang takes for --quantization. With these, the checkpoint's config decides the format.
ALIASES: tuple[str, ...] = ("gptq_marlin", "awq_marlin", "moe_wna16", "w8a8_int8", "w8a8_fp8", "auto-round-int8")
ALIASES += ("modelopt_fp4", "modelopt_fp8", "modelopt_mixed")
NAMES = (*readers.READERS, *rounding.ROUNDED, *ALIASES)
# MLA models concatenate and split these weights themselves.
KEEP_IN_16_BITS = ("kv_b_proj", "fused_qkv_a_proj_with_mqa")


def not_made_at_load(method: str) -> Refusal:
    return Refusal(f"it has no quantization_config, and only int4 and fp8 are made at load, not {method}.")


class Config(QuantizationConfig):
    method: str  # set by a subclass for each name, as SGLang passes no name if the checkpoint has no config

    def __init__(self, plan: Plan | None = None) -> None:
        super().__init__()
        if plan is None and self.method not in rounding.ROUNDED:
            raise not_made_at_load(self.method)
        self.plan = plan or rounding.plan(self.method)

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "Config":
        return cls(readers.read({"quant_method": cls.method} | config))

    @classmethod
    def get_config_filenames(cls) -> list[str]:
        return []

    @classmethod
    def override_quantization_method(cls, hf_quant_cfg: Any, user_quant: str | None) -> str | None:
        stored = readers.method_of(hf_quant_cfg)
        return stored if stored == cls.method and user_quant in (None, stored, *ALIASES) else None

    def set_checkpoint_tensor_names(self, names: Iterable[str]) -> None:
        self.plan.read_tensor_names(names)

    def get_quant_method(self, layer: Any, prefix: str) -> Any:
        if isinstance(layer, FusedMoE):
            return experts.method_for(layer, prefix, self.plan)
        if isinstance(layer, LinearBase):
            ours = None if prefix.endswith(KEEP_IN_16_BITS) else linear.method_for(layer, prefix, self.plan)
            return ours or UnquantizedLinearMethod()
        return None  # `vocabulary` quantises the head and the embedding, once the model is built

    def is_linear_unquantized(self, prefix: str) -> bool:
        return not any(self.plan.of_layer(prefix))

    def can_fuse_shared_expert(self) -> bool:
        return False

    def get_name(self) -> str:
        """Avoids SGLang's method names, which would make models take code paths for SGLang's weight layouts."""
        return "sglang-xpu"

    def get_supported_act_dtypes(self) -> list[torch.dtype]:
        return [torch.float16, torch.bfloat16, torch.float32]

    @classmethod
    def get_min_capability(cls) -> int:
        return 0

    def get_scaled_act_names(self) -> list[str]:
        return []


def _register(methods: dict[str, type]) -> None:
    methods.update({name: type(Config.__name__, (Config,), {"method": name}) for name in NAMES})


SEAMS = (
    Seam(
        "sglang.srt.layers.quantization.QUANTIZATION_METHODS",
        None,
        "register",
        reason="On an XPU most of SGLang's methods fail at load, or need Intel's wheel.",
        until="A platform that is not out of tree can supply a quantisation config.",
        hook=_register,
        serves="quant",
    ),
    Seam(
        "sglang.srt.arg_groups.choices.add_quantization_method_choices",
        None,
        "register",
        reason="Adds --quantization int4.",
        until="Never: this is SGLang's registry.",
        hook=lambda add: add(["int4"]),
        serves="quant",
    ),
    Seam(
        "sglang.srt.configs.model_config.logger",
        None,
        "register",
        reason="SGLang warns that its own kernels for these formats are slow, though they do not run.",
        until="A quantisation config says whether it is optimised.",
        hook=lambda logger: logger.addFilter(lambda record: "quantization is not fully" not in str(record.msg)),
        serves="quant",
    ),
)
