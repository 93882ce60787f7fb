"""Builds a model's layers on the meta device, so that we can read their specs without weights or GPU memory."""

import contextlib
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

import torch
from sglang.srt import runtime_context
from sglang.srt.configs.load_config import LoadConfig
from sglang.srt.configs.model_config import ModelConfig
from sglang.srt.layers.moe.utils import initialize_moe_config
from sglang.srt.lora.lora_manager import LoRAManager
from sglang.srt.model_loader import loader
from sglang.srt.plugins import load_plugins
from sglang.srt.server_args import ServerArgs

from sglang_xpu.integration.core.layers import Layers
from sglang_xpu.integration.core.seam import relies_on
from sglang_xpu.ops.core.spec import Specs

SEAMS = (
    relies_on(
        "sglang.srt.model_loader.loader._initialize_model",
        "model_config, load_config, quant_config",
        "Builds a model's layers without loading weights into them.",
    ),
    relies_on(
        "sglang.srt.model_loader.loader.DefaultModelLoader._get_all_weights",
        "self, model_config, model",
        "Reads a checkpoint's tensors, without the work that follows a load.",
    ),
)


def specs(model: str, lora_rank: int = 0, **flags: Any) -> Specs:
    with described(model, lora_rank, **flags) as layers:
        return layers.specs()


def described(model: str, lora_rank: int = 0, **flags: Any) -> contextlib.AbstractContextManager[Layers]:
    """Returns `built` for a model's path and flags. With `lora_rank`, every module that can take LoRA does."""
    load_plugins()
    if lora_rank:
        lora = {"max_lora_rank": lora_rank, "lora_target_modules": ["all"], "lora_backend": "xpu"}
        flags = {"enable_lora": True} | lora | flags
    return built(ServerArgs(model_path=model, skip_tokenizer_init=True, **flags))


@contextlib.contextmanager
def built(args: ServerArgs, check_weights: bool = False) -> Iterator[Layers]:
    """Yields the model's layers. Inside the block, SGLang's runtime context is that of the server's rank 0.

    With `check_weights`, the checkpoint is loaded too. A copy to the meta device reads nothing, so that costs little,
    and it raises the same error as the real load for a damaged file or a missing tensor.
    """
    args.resolve_once()
    args.check_server_args()
    context = runtime_context.create_context(args, role="scheduler", ranks=runtime_context.SpawnRanks(0, gpu_id=0))
    with runtime_context.use_context(context), context.parallel.override(**_fake_groups(context.parallel)):
        initialize_moe_config()
        yield _build(args, check_weights)


def _fake_groups(parallel: Any) -> dict[str, Any]:
    """Returns fake process groups. A layer asks its group only for a size and a rank while it is built."""

    def as_rank_zero(size: int) -> SimpleNamespace:
        links = {"cpu_group": None, "device_group": SimpleNamespace(rank=lambda: 0, size=lambda: size)}
        return SimpleNamespace(world_size=size, rank=0, rank_in_group=0, is_first_rank=True, is_last_rank=True, **links)

    groups = ("tp", "pp", "attn_tp", "attn_cp", "moe_ep", "moe_tp", "moe_dp")
    return {f"{name}_group": as_rank_zero(getattr(parallel, f"{name}_size")) for name in groups}


def _on_meta(config: ModelConfig, load: LoadConfig) -> torch.nn.Module:
    shared_experts = loader.resolve_model_shared_experts(config, load)
    with (
        runtime_context.get_model().override(shared_experts=shared_experts),
        loader.set_default_torch_dtype(config.dtype),
        torch.device("meta"),
    ):
        return loader._initialize_model(config, load, loader.DummyModelLoader(load).model_quant_config(config))


def draft(target: ModelConfig) -> torch.nn.Module | None:
    """Returns the launch's draft model, or None if it has none. Call it inside `built`."""
    flags = runtime_context.get_spec()
    if flags.speculative_algorithm in (None, "NGRAM"):
        return None
    path, revision = flags.speculative_draft_model_path, flags.speculative_draft_model_revision
    config = ModelConfig.from_server_args(
        runtime_context.get_server_args(), path, revision, is_draft_model=True, context_length=target.context_len
    )
    return _on_meta(config, LoadConfig())


def _build(args: ServerArgs, check_weights: bool) -> Layers:
    # Make a new ModelConfig, as a worker does. The launcher's predates some decisions, such as gpt-oss's dtype.
    config, load, lora = ModelConfig.from_server_args(args), LoadConfig(), runtime_context.get_lora()
    model = _on_meta(config, load)
    if check_weights:
        reader = loader.DefaultModelLoader(LoadConfig(load_format=runtime_context.get_model().load_format))
        with loader.set_default_torch_dtype(config.dtype):
            reader.load_weights_only(model, reader._get_all_weights(config, model), torch.device("meta"))
    if not lora.enable_lora:
        return Layers(model, config, None)
    pool = {"max_lora_rank": lora.max_lora_rank, "target_modules": lora.lora_target_modules}
    pool |= {"lora_paths": lora.lora_paths}
    try:
        with _LiteralsOnCpu():
            manager = LoRAManager(
                model, config.hf_config, lora.max_device_loras, load, config.dtype, args, lora.lora_backend, **pool
            )
    except RuntimeError as error:  # SGLang wraps our refusal of an adapter in this
        raise ValueError(str(error)) from error
    return Layers(model, config, manager)


class _LiteralsOnCpu(torch.overrides.TorchFunctionMode):
    """Makes `torch.tensor` allocate on the CPU. LoRA wrappers read such tensors back, which fails on meta."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        options = kwargs or {}
        return function(*args, **options | {"device": "cpu"} if function is torch.tensor else options)
