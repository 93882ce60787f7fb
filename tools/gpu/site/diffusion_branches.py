"""The rig-only hooks that make SGLang's diffusion runtime take an NVIDIA GPU for an XPU."""

from types import SimpleNamespace

RUNTIME = "sglang.multimodal_gen.runtime"


def choose_xpu(platforms):
    platforms.builtin_platform_plugins["xpu"] = lambda: f"{RUNTIME}.platforms.xpu.XpuPlatform"


def xpu_on_cuda(xpu):
    torch, platform = xpu.torch, xpu.XpuPlatform
    xpu.torch = SimpleNamespace(**vars(torch) | {"xpu": torch.cuda})
    platform.device_name = platform.device_type = "cuda"
    platform.get_local_torch_device = classmethod(lambda cls: torch.device("cuda", xpu.envs.LOCAL_RANK))
    platform.get_device = lambda self, local_rank: torch.device("cuda", local_rank)
    platform.get_torch_distributed_backend_str = lambda self: "nccl"


def no_merged_gate(h3):
    h3.can_use_indexed_gate_rmsnorm_scale_shift = lambda *args: False


def no_exact_pinning(offload):
    offload._pin_in_place = lambda tensor: False


HOOKS = {
    f"{RUNTIME}.platforms": choose_xpu,
    f"{RUNTIME}.platforms.xpu": xpu_on_cuda,
    f"{RUNTIME}.models.dits.minimax_h3": no_merged_gate,
    f"{RUNTIME}.managers.memory_managers.layerwise_offload": no_exact_pinning,
}
