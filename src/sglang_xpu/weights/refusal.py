"""The error that refuses a checkpoint."""

from collections.abc import Sequence

SUPPORTED_FORMATS_ADVICE = (
    "Use a GPTQ, AWQ, AutoRound, compressed-tensors, fp8 or NVFP4 checkpoint of 4 or 8 bits, a GGUF file, "
    "or the 16-bit checkpoint with --quantization int4 or fp8."
)


class Refusal(ValueError):
    """A checkpoint cannot be served. The message gives the cause."""

    def __str__(self) -> str:
        return f"sglang-xpu cannot load this checkpoint: {super().__str__()}"


def unsupported(what: str) -> Refusal:
    return Refusal(f"it has {what}. {SUPPORTED_FORMATS_ADVICE}")


def summarise_names(names: Sequence[str]) -> str:
    """Returns the first three names and a count of the rest, for use in a message."""
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")
