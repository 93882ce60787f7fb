"""Attention over the KV cache: our kernels in SGLang's `triton` backend, and Intel tile sizes for SGLang's kernels."""

from sglang_xpu.integration.core import stand_in
from sglang_xpu.integration.core.feature import Feature, Launch, Part

PAGE_SIZE = 64  # the default, which is the most keys that the kernels load as one tile
# SGLang admits a request only with a few pages to spare, so a KV cache below this size keeps pages of one token.
MIN_PAGED_TOKENS = 32 * PAGE_SIZE

FEATURE = Feature(
    "attention",
    parts={
        "pages": Part(if_missing="attention is slower, unless you pass --page-size 64"),
        "tiles": Part(if_missing="SGLang's attention kernels run at their own tiles, which is slower"),
    },
    op_families=("paged_attention",),
    sglang_has=("paged_attention",),
)


def resolve_arguments(launch: Launch) -> None:
    stand_in.refuse_wheel_flags(
        launch.args, "attention_backend", "prefill_attention_backend", "decode_attention_backend"
    )
