"""On the simulator, one process imports this and forks the others, so that SGLang is imported once."""

import gc
import importlib
import logging

MODULES = ("entrypoints.engine", "arg_groups.pipeline", "managers.scheduler", "models.registry", "lora.lora_manager")

logging.disable(logging.WARNING)  # this process has the terminal
for name in MODULES:
    importlib.import_module(f"sglang.srt.{name}")
importlib.import_module("transformers.models.llama.modeling_llama")  # and so what all its models share
importlib.import_module("sglang_xpu.ops").declared()
importlib.import_module("sglang.srt.plugins").load_plugins()
gc.freeze()  # or each fork's collections would copy every page
logging.disable(logging.NOTSET)
