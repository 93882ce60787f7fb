"""Adds `--speculative-algorithm none`, which SGLang lacks, and a warning about drafts that are never accepted."""

from sglang_xpu.integration.core.feature import Feature, Part

FEATURE = Feature(
    "--speculative-algorithm none",
    if_missing="only leaving out --speculative-algorithm turns speculation off",
    parts={"acceptance": Part(if_missing="drafts that are never accepted are not reported")},
)
