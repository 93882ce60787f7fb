"""Runs each of the rig's hooks as soon as its module has loaded, in every process. SGLang's files stay unedited."""

import importlib.abc
import importlib.util
import sys

import diffusion_branches
import held_memory
import marlin_types
import stand_in_order
import xpu_branches

HOOKS = {}
for part in xpu_branches, diffusion_branches, stand_in_order, held_memory, marlin_types:
    for target, added in part.HOOKS.items():
        HOOKS.setdefault(target, []).append(added)


class AfterImport(importlib.abc.MetaPathFinder):
    def find_spec(self, name, path, target=None):
        if (hooks := HOOKS.pop(name, None)) is None:
            return None
        spec = importlib.util.find_spec(name)
        HOOKS[name] = hooks
        if spec is None:
            return None
        load = spec.loader.exec_module

        def load_and_hook(module):
            load(module)
            if module.__name__ == name:
                for hook in hooks:
                    hook(module)

        spec.loader.exec_module = load_and_hook
        return spec


sys.meta_path.insert(0, AfterImport())
