"""One module for each thing that we change in SGLang. A module may define either of:

SEAMS                           its `Seam` records
resolve_arguments(server_args)  assigns defaults and refuses what cannot be served, once, in the launcher
"""

from typing import Any


def left_unset(server_args: Any, field: str) -> bool:
    """Whether the user gave no value for a field whose default is None, whatever SGLang has filled in since."""
    return server_args._raw_input[field] is None
