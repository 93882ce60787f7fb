"""A second diffusion plugin, which saves what reaches the decoders and which of our kernels ran before that."""

import collections
import os

import torch
from sglang.multimodal_gen.runtime.platforms.plugins import HookRegistry, HookType

from sglang_xpu.ops.core import launch

STAGES = "sglang.multimodal_gen.runtime.pipelines_core.stages.model_specific_stages.minimax_h3.stages"

ran = collections.Counter()
counting = launch.intercept(lambda item: (ran.update([item.kernel.name]), item.run()))


def save(stage, batch, server_args):
    seen = {"video": batch.latents.cpu(), "audio": batch.audio_latents.cpu(), "ran": dict(ran)}
    torch.save(seen | {"offloaded": server_args.layerwise_offload_components}, os.environ["WITNESS_FILE"])


def register():
    counting.__enter__()
    HookRegistry.register(f"{STAGES}.decoding.MiniMaxH3DecodingStage.forward", save, HookType.BEFORE)
