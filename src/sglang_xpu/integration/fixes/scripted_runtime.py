"""SGLang's scripted test runtime. The radix root is locked for good, which is not a lock that any request holds."""

import os
from collections.abc import Callable
from typing import Any

from sglang_xpu.integration.core.feature import Feature
from sglang_xpu.integration.core.seam import Seam

FEATURE = Feature("the scripted runtime's lock counts", found_in=("1.0.1",))


def _none_on_the_root(count: Callable[[Any, Any], int], tree_cache: Any, node_handle: Any) -> int:
    return 0 if node_handle is None or node_handle == tree_cache.root_node_handle() else count(tree_cache, node_handle)


LOCK_REFS = Seam(
    "sglang.test.scripted_runtime.context.radix.get_node_lock_ref",
    "tree_cache, node_handle",
    "around",
    reason="A request whose last node is the radix root reports 0 lock references.",
    until="SGLang skips the root here, as its walk over all nodes does.",
    hook=_none_on_the_root,
)

# Checking a seam imports its target, and a server should not depend on SGLang's test code.
SEAMS = (LOCK_REFS,) if os.environ.get("SGLANG_TEST_SCRIPTED_RUNTIME", "").lower() in ("1", "true", "yes", "y") else ()
