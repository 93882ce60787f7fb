"""Predicts what a launch would do, from the model's real configuration and without loading any weight."""

import dataclasses
from collections.abc import Callable
from pathlib import Path
from typing import Any

from sglang.srt import runtime_context
from sglang.srt.plugins import load_plugins
from sglang.srt.server_args import prepare_server_args

from sglang_xpu import device, providers
from sglang_xpu.configuration import Fields
from sglang_xpu.integration.core import unloaded
from sglang_xpu.integration.core.layers import Layers
from sglang_xpu.integration.features.quantisation import linear, vocabulary
from sglang_xpu.integration.preview import arguments, fit
from sglang_xpu.ops.core.spec import of_kind
from sglang_xpu.ops.embedding.spec import QuantEmbedding
from sglang_xpu.ops.experts.spec import ExpertLayer
from sglang_xpu.ops.matmul.spec import QuantMatmul
from sglang_xpu.weights.codecs.plain import PLAIN
from sglang_xpu.weights.gguf import folder


def _formats(layers: Layers) -> list[str]:
    """Describes each quantised weight format, with the provider that would serve it."""
    specs, of_vocabulary = layers.specs(), tuple(vocabulary.read_specs(layers))
    found = {("linear layers", spec.format, linear.op_name(spec.format)) for spec in linear.read_specs(layers)}
    found |= {("the head", spec.format, linear.op_name(spec.format)) for spec in of_kind(QuantMatmul, of_vocabulary)}
    found |= {("the embedding", spec.format, "embedding") for spec in of_kind(QuantEmbedding, of_vocabulary)}
    found |= {("experts", form, "experts") for spec in of_kind(ExpertLayer, specs) for form in spec.formats}
    for op in {op for _, form, op in found if form != PLAIN}:
        providers.fit(op, specs)
    return sorted(f"{what} in {form}, by {providers.choice(op).provider}" for what, form, op in found if form != PLAIN)


def _has_weights(args: Any) -> bool:
    """Returns whether the weights files are on disk, and would go through SGLang's usual loader."""
    if folder.for_model(args.model_path, args.revision):
        return args.load_format != "dummy"
    found = (path for suffix in ("safetensors", "bin", "pt") for path in Path(args.model_path).glob(f"*.{suffix}"))
    return args.load_format in ("auto", "safetensors", "pt", "mistral") and any(found)


class Survey:
    def __init__(self, argv: list[str]) -> None:
        load_plugins()
        self._args = prepare_server_args(argv)

    def inputs(self, read_config: Callable[[str | None, str], Fields]) -> tuple[dict[str, Any], Fields]:
        """Returns the flags that were given, and `read_config(revision, overrides)`, which may refuse a huge model."""
        return arguments.given(self._args), read_config(self._args.revision, self._args.json_model_override_args)

    def facts(self) -> dict[str, Any]:
        """Builds the model on the meta device and describes it. Raises what the real launch would raise."""
        has_files = _has_weights(self._args)
        with unloaded.built(self._args, check_weights=has_files) as layers:
            model, parallel, lora = layers.config, runtime_context.get_parallel(), runtime_context.get_lora()
            adapters = layers.lora.configs.values() if layers.lora else ()
            return {
                "card": device.current().name,
                "dtype": str(model.dtype).removeprefix("torch."),
                "context": model.context_len,
                "page_size": runtime_context.get_schedule().page_size,
                "generates": model.is_generation,
                "multimodal": bool(model.is_multimodal),
                "images": bool(model.is_image_understandable_model),
                "tp_size": parallel.tp_size,
                "cards": parallel.tp_size * parallel.pp_size * parallel.dp_size,
                "formats": _formats(layers),
                "codes": sorted({spec.format.name for spec in linear.read_specs(layers)}),  # such as "int4"
                "files": has_files,  # whether the weights files were checked
                "lora": bool(lora.enable_lora),
                "adapters": [each.lora_name for each in lora.lora_paths or ()],
                "adapted": sorted({name for each in adapters for name in each.target_modules}),  # the modules with LoRA
                "memory": dataclasses.asdict(fit.of(layers)),
            }
