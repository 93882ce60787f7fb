"""Loads a model with SGLang's loader as one rank would, without an engine. Call it in a child process."""

import dataclasses
import functools
import gc
import io
import logging
from types import SimpleNamespace

import torch

from sglang_xpu import device, integration
from tests.harness import rig


@dataclasses.dataclass
class Loaded:
    weights: dict  # by parameter. A quantised one is given as the matrix that it stands for.
    formats: dict  # by quantised parameter
    log: str
    peak: int  # bytes on the device
    final: int
    kv_scales: list  # of the keys and the values, for each attention layer


_freeze = functools.cache(gc.freeze)  # or each collection would walk all of SGLang


def load(folder, rank=0, **flags):
    integration.activate()
    from sglang.srt import runtime_context
    from sglang.srt.configs.device_config import DeviceConfig
    from sglang.srt.configs.load_config import LoadConfig
    from sglang.srt.layers.moe.utils import initialize_moe_config
    from sglang.srt.model_loader import loader
    from sglang.srt.plugins import load_plugins
    from sglang.srt.server_args import ServerArgs

    load_plugins()
    _freeze()
    log = io.StringIO()
    for name in "sglang_xpu", "sglang.srt.models":
        logging.getLogger(name).handlers = [logging.StreamHandler(log)]
    args = ServerArgs(model_path=str(folder), **{"dtype": "float32", "skip_tokenizer_init": True} | flags)
    args.resolve_once()
    context = runtime_context.create_context(args, role="scheduler", ranks=runtime_context.SpawnRanks(rank, gpu_id=0))
    with runtime_context.use_context(context), context.parallel.override(**_groups(context.parallel)):
        initialize_moe_config()
        config = runtime_context.process_model_config()
        how = LoadConfig(load_format=runtime_context.get_model().load_format)
        gpu = device.module()
        gc.collect()  # frees the model from the previous call
        gpu.reset_peak_memory_stats()
        before = gpu.memory_allocated()
        with runtime_context.get_model().override(shared_experts=loader.resolve_model_shared_experts(config, how)):
            model = loader.get_model_loader(how, config).load_model(
                model_config=config, device_config=DeviceConfig(rig.DEVICE)
            )
        peak, final = gpu.max_memory_allocated() - before, gpu.memory_allocated() - before
    scales = [(each.k_scale_float, each.v_scale_float) for each in model.modules() if hasattr(each, "k_scale_float")]
    return Loaded(*weights_of(model), log.getvalue(), peak, final, scales)


def _groups(parallel):
    def group(kind):
        size, rank = getattr(parallel, f"{kind}_size"), getattr(parallel, f"{kind}_rank")
        links = SimpleNamespace(rank=lambda: rank, size=lambda: size)
        ends = {"is_first_rank": rank == 0, "is_last_rank": rank == size - 1}
        return SimpleNamespace(
            world_size=size, rank=rank, rank_in_group=rank, cpu_group=None, device_group=links, **ends
        )

    return {f"{kind}_group": group(kind) for kind in ("tp", "pp", "attn_tp", "attn_cp", "moe_ep", "moe_tp", "moe_dp")}


def weights_of(model):
    weights, formats = {}, {}
    for name, each in model.named_parameters():
        if stored := getattr(each, "stored", None):  # a quantised head or embedding
            weights[name], formats[name] = _values(each.segment, stored.slot), str(each.segment.codec)
        else:
            weights[name] = each.data.cpu()
    for prefix, layer in model.named_modules():
        for slot in getattr(getattr(layer, "quant_method", None), "slots", ()):
            name, segments = f"{prefix}.{slot.name}", slot.weight().segments
            for each in slot.names:
                weights.pop(f"{prefix}.{each}", None)
            weights[name] = torch.cat([_values(segment, slot) for segment in segments], -2)
            formats[name] = ", ".join(str(segment.codec) for segment in segments)
    return weights, formats


def _values(segment, slot):
    stored = [
        part.storage((*slot.shape[:-2], segment.outputs, segment.columns))
        for part in segment.codec.parts(slot.dtype).values()
    ]
    assert [(each.shape, each.dtype) for each in segment.tensors] == stored
    assert all(each.is_contiguous() for each in (*segment.tensors, segment.order) if each is not None)
    segment = segment.map(lambda tensor: tensor.cpu())
    if segment.rounded_scales is not None:
        assert torch.equal(segment.rounded_scales, segment.tensor("scales").to(slot.dtype))
    values = segment.decode(dtype=torch.float64)
    if segment.order is not None:
        inputs = segment.order.long()[..., None, :].expand_as(values)
        values = values.new_zeros(*values.shape[:-1], slot.shape[-1]).scatter_add(-1, inputs, values)
    return values.float()
