"""Makes `--speculative-algorithm none` the same launch as one without the flag."""

from typing import Any

from sglang_xpu.integration.core.seam import Seam


def _drop_none(server_args: Any) -> None:
    if (server_args.speculative_algorithm or "").lower() == "none":
        server_args.speculative_algorithm = None


SEAMS = (
    Seam(
        "sglang.srt.server_args.ServerArgs.resolve_once",
        "self",
        "before",
        reason="SGLang takes none for the name of an algorithm, and then refuses adapters.",
        until="SGLang has a value of the flag that turns speculation off.",
        hook=_drop_none,
    ),
)
