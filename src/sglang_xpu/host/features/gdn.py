"""The gated delta net's kernels, the settings that they need, and a refusal for what they cannot serve."""

import inspect
import os
from typing import Any

from sglang.srt.arg_groups.overrides import model_config_of
from sglang.srt.configs.hybrid_arch import hybrid_gdn_config
from sglang.srt.layers.attention.linear.kernels.gdn_triton import TritonGDNKernel

from sglang_xpu.host import gdn_kernel, own_code, stand_in
from sglang_xpu.host.gdn_kernel import GatedDeltaKernel
from sglang_xpu.host.seam import Seam
from sglang_xpu.ops.gdn.layout import SNAPSHOT_GRID

BACKEND = "sglang.srt.layers.attention.linear.gdn_backend"
CONV_DTYPE = "SGLANG_MAMBA_CONV_DTYPE"
BACKEND_FIELDS = [f"linear_attn{phase}_backend" for phase in ("", "_decode", "_prefill", "_verify")]
ROLES = {
    "decode_kernel": ("gdn.decode", "gdn.buffered"),
    "extend_kernel": ("gdn.prefill",),
    "verify_kernel": ("gdn.verify",),
    "tree_verify_kernel": ("gdn.verify",),
}

_our_environment: dict[str, str] = {}


def _unserved(backend: Any) -> list[str]:
    cache = backend.state_pool.mamba_cache
    asked = {
        gdn_kernel.MULTI_ITEM: backend.enable_mis,
        gdn_kernel.LOSSLESS: getattr(cache, "intermediate_ssm_u", None) is not None,
        "this model's gdn_round_beta_to_input_dtype": backend._round_beta_to_input_dtype,
        f"a mamba_chunk_size other than {SNAPSHOT_GRID}": backend.mamba_chunk_size != SNAPSHOT_GRID,
    }
    source = inspect.getsource(inspect.getmodule(type(backend)) or type(backend))
    unknown = [f"SGLang's new argument {name}" for name in gdn_kernel.unknown_keywords(source)]
    return [feature for feature, wanted in asked.items() if wanted] + unknown


def _install(dispatcher: Any, backend: Any, backends: Any) -> None:
    """Takes the place of SGLang's Triton kernels. A back end that the user named, such as intel_xpu, stays."""
    ours = GatedDeltaKernel()
    for role, ops in ROLES.items():
        if type(getattr(dispatcher, role)) is TritonGDNKernel and not any(map(own_code.keeps, ops)):
            if unserved := _unserved(backend):
                raise ValueError(
                    f"The gated delta net of sglang-xpu cannot serve {', '.join(unserved)}. "
                    "SGLANG_XPU_PROVIDER=gdn=sglang leaves it to SGLang's own kernels."
                )
            setattr(dispatcher, role, ours)


def _snapshot_in_kernel(result: bool, kernel: Any) -> bool:
    return result or isinstance(kernel, GatedDeltaKernel)


SEAMS = (
    Seam(
        f"{BACKEND}.GDNAttnBackend._create_kernel_dispatcher",
        "self, backends",
        "after",
        reason="Puts our decode, prefill and verify in place of SGLang's Triton kernels.",
        until="A platform can register a --linear-attn-backend.",
        hook=_install,
        family="gdn",
    ),
    Seam(
        f"{BACKEND}.use_track_state_snapshot",
        "kernel",
        "after",
        reason="The radix cache gets the one chunk state that it keeps, in float32, instead of all of them in 16 bits.",
        until="supports_track_state_snapshot is enough, outside batch-invariant mode too.",
        hook=_snapshot_in_kernel,
        family="gdn",
    ),
)


def _follow_model_type(dtype: Any) -> None:
    """SGLang keeps the convolution's history in bfloat16 for any model, and has only this variable to say otherwise."""
    if os.environ.get(CONV_DTYPE) == _our_environment.pop(CONV_DTYPE, ""):
        del os.environ[CONV_DTYPE]  # we set it for an earlier engine of this process
    if dtype is not None and CONV_DTYPE not in os.environ:
        os.environ[CONV_DTYPE] = _our_environment[CONV_DTYPE] = str(dtype).removeprefix("torch.")


def resolve_arguments(server_args: Any) -> None:
    model = model_config_of(server_args)
    _follow_model_type(None if hybrid_gdn_config(model) is None else model.dtype)
    for field in BACKEND_FIELDS:
        if getattr(server_args, field) == "intel_xpu" and stand_in.installed():
            flag = "--" + field.replace("_", "-")
            raise ValueError(f"{flag} intel_xpu needs sgl_kernel. Leave the flag out, or {stand_in.WAY_OUT}.")
