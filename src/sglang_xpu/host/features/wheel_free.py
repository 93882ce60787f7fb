"""Starting without Intel's wheel: defaults that don't need it, and a refusal for flags that do."""

from typing import Any

from sglang_xpu.host import stand_in
from sglang_xpu.host.features import left_unset
from sglang_xpu.host.seam import Seam

SERVED_BY_WHEEL = (
    "attention_backend",
    "prefill_attention_backend",
    "decode_attention_backend",
    "sampling_backend",
    "lora_backend",
)

SEAMS = (
    Seam(
        "sglang.srt.arg_groups.overrides.caller_supplied",
        "server_args, field",
        "rely",
        reason="We read the same raw input, to default only what the user left unset.",
        until="A platform is told which fields the user set.",
    ),
)


def resolve_arguments(server_args: Any) -> None:
    if not stand_in.installed():
        return
    if left_unset(server_args, "sampling_backend"):
        server_args.sampling_backend = "pytorch"
    for field in SERVED_BY_WHEEL:
        if getattr(server_args, field) == "intel_xpu":
            flag = "--" + field.replace("_", "-")
            raise ValueError(f"{flag} intel_xpu needs sgl_kernel. Leave the flag out, or {stand_in.WAY_OUT}.")
