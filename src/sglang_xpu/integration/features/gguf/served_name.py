"""Lets a GGUF model be served under the name that the user typed, such as "qwen3:8b", although it has a colon.

In a request, "base:x" selects the adapter x. SGLang matches the whole served name first, so a colon in it is harmless.
"""

from collections.abc import Callable
from typing import Any

from sglang.srt.arg_groups.model_override_base import resolving_view
from sglang.srt.arg_groups.overrides import declare_resolution

from sglang_xpu.integration.core.seam import Seam
from sglang_xpu.weights.gguf import folder


def _check_without_colons(check: Callable[[Any], None], server_args: Any) -> None:
    args = resolving_view(server_args)
    if ":" not in (name := args.served_model_name or "") or not folder.stands_for_gguf(args.model_path):
        return check(server_args)
    declare_resolution(server_args, "sglang_xpu.gguf", served_model_name=name.replace(":", "-"))
    try:
        return check(server_args)
    finally:
        declare_resolution(server_args, "sglang_xpu.gguf", served_model_name=name)


SEAMS = (
    Seam(
        "sglang.srt.arg_groups.validation_hook.check_server_args",
        "server_args",
        "around",
        reason="SGLang refuses a served name with a colon, which Ollama's names and owner/repo:Q4_K_M both have.",
        until="SGLang allows a colon in any served name, as it does in an object store's address.",
        hook=_check_without_colons,
    ),
)
