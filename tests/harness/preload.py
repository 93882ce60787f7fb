"""What the fork server imports. Plugins are not loaded here, so that a test can still change what they will find."""

import gc
import importlib

from tests.harness import cold_cuda, rig

MODULES = [
    "sglang.srt.entrypoints.engine",
    "sglang.srt.managers.scheduler",
    "sglang.srt.models.llama",
    "sglang.srt.models.qwen2",
    "tests.harness.inside",
]

gc.disable()
if rig.ON_GPU:
    cold_cuda.answer_from_memory()
for name in MODULES:
    importlib.import_module(name)
gc.freeze()  # or each fork's collections would walk, and so copy, every page
gc.enable()
