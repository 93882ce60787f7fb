"""An in-memory `sgl_kernel` for machines without Intel's wheel.

SGLang imports many names from the wheel that it never calls. Those that common models do call are supplied by the
features, each in its module `stand_in`. Any other name imports, and explains itself if it is called.

Those modules load while SGLang is half imported, so they must not import it at their top.
"""

import functools
import importlib
import importlib.abc
import importlib.util
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any, NoReturn

import torch

from sglang_xpu.integration.core import feature

# SGLang expects that these may be missing, and on an ImportError does without them or refuses the feature itself.
ABSENT = ("scalar_type", "kvcacheio", "top_k_renorm_prob", "top_p_renorm_prob")

WAY_OUT = "install Intel's sgl_kernel wheel (https://github.com/sgl-project/sgl-kernel-xpu)"


@functools.cache
def _parts() -> list[ModuleType]:
    return [importlib.import_module(name) for name in feature.modules_named("stand_in")]


def ops() -> set[str]:
    """The ops that SGLang reaches only through the stand-in."""
    return {name for part in _parts() for name in getattr(part, "OPS", ())}


def refuse_wheel_flags(args: Any, *fields: str, value: str = "intel_xpu") -> None:
    """Stops a launch in which one of these flags names Intel's kernels, if they are not here."""
    for field in fields:
        if installed() and getattr(args, field) == value:
            flag = "--" + field.replace("_", "-")
            raise ValueError(f"{flag} {value} needs sgl_kernel. Leave the flag out, or {WAY_OUT}.")


def _refusal(name: str) -> Callable[..., NoReturn]:
    def refuse(*args: Any, **kwargs: Any) -> NoReturn:
        caller = sys._getframe(1).f_globals.get("__name__")
        raise NotImplementedError(
            f"{caller} needs {name}, which sglang-xpu does not supply. Turn that feature off, or {WAY_OUT}."
        )

    return refuse


class _Module(ModuleType):
    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name in ABSENT:
            raise AttributeError(name)
        ours = (getattr(part, name) for part in _parts() if name in part.__all__)
        setattr(self, name, next(ours, None) or _refusal(f"{self.__name__}.{name}"))
        return getattr(self, name)


class _Finder(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        package, _, rest = name.partition(".")
        if package != "sgl_kernel" or rest.rpartition(".")[2] in ABSENT:
            return None
        return ModuleSpec(name, self, is_package=True)

    def create_module(self, spec: ModuleSpec) -> ModuleType:
        return _Module(spec.name)

    def exec_module(self, module: ModuleType) -> None:
        pass


_finder = _Finder()


def installed() -> bool:
    """Whether the stand-in, and not Intel's wheel, is this process's `sgl_kernel`."""
    return _finder in sys.meta_path


def install() -> None:
    if installed() or importlib.util.find_spec("sgl_kernel"):
        return
    sys.meta_path.append(_finder)
    # SGLang's XPU graph runner registers a fake for this operator, which fails unless the operator is defined.
    torch.library.define("sgl_kernel::fwd", "(Tensor q) -> ()")
    # The diffusion layers do the same for this one, and are imported before any diffusion plugin runs.
    torch.library.define("sgl_kernel::fused_scale_residual_norm_scale_shift", "(Tensor x) -> ()")
