"""Triton compiles some of SGLang's kernels again for a new size or address, and every running request waits."""

from sglang_xpu.integration.core.feature import Feature, Part

FEATURE = Feature(
    "kernels that compile once",
    parts={"kernels": Part(instead="now and then, a request waits for one of SGLang's kernels to compile")},
    found_in=("1.0.1",),
)
