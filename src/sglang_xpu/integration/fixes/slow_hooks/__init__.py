"""For each hook, SGLang searches every module for other names of its target. That takes seconds in each process."""

from sglang_xpu.integration.core.feature import Feature, Part

FEATURE = Feature(
    "quick hooks",
    parts={"methods": Part(instead="each process takes a few seconds more to start")},
    found_in=("1.0.1",),
)
