"""One module for each thing that we change in SGLang. A module may define any of:

SEAMS                           its `Seam` records
resolve_arguments(server_args)  assigns defaults and refuses what cannot be served, once, in the launcher
model_loaded(model)             runs in each worker, after the weights load and before any graph is captured
"""

from typing import Any


def left_unset(server_args: Any, field: str) -> bool:
    """Whether the user gave no value for a field whose default is None, whatever SGLang has filled in since."""
    return server_args._raw_input[field] is None
