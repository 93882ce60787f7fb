"""A peft adapter in; weights that SGLang's pool can hold, or a refusal, out.

`files` reads a folder, `options` and `selection` its configuration and `tensors` its weights, as one `Update`
for each adapted module. `packing` fits those into the `Layout` of the model that is being served.
"""

from collections.abc import Mapping
from typing import Any

import torch

from sglang_xpu.adapters.files import read_folder
from sglang_xpu.adapters.layout import Layout, SavedWeight, Target
from sglang_xpu.adapters.options import Options
from sglang_xpu.adapters.packing import Packed, pack
from sglang_xpu.adapters.refusal import Refusal
from sglang_xpu.adapters.tensors import read_updates

__all__ = ["Layout", "Packed", "Refusal", "SavedWeight", "Target", "convert", "read_folder"]


def convert(config: Any, tensors: Mapping[str, torch.Tensor], layout: Layout, max_rank: int | None = None) -> Packed:
    """Raises `Refusal` unless the result computes what peft would. The result shares no memory with `tensors`."""
    return pack(read_updates(tensors, Options(config, layout.model_type), layout), layout, max_rank)
