"""Works out what Triton's JIT would compile for one launch: the kernel, its argument types, constants and options."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from triton.backends.compiler import BaseBackend
from triton.runtime import JITFunction
from triton.runtime.jit import create_function_from_signature

from tools.intel.source import PRELUDE, Modules

_prepared: dict[Callable[..., Any], tuple[Modules, str, Callable[..., Any], list[str]]] = {}


@dataclass(frozen=True)
class Variant:
    """One specialisation of a kernel. Launches that would share a binary give equal variants."""

    job: str  # A module for worker.py. It names the other modules by their content.
    name: str = field(compare=False)
    modules: Modules = field(compare=False, repr=False)
    settings: dict[str, Any] = field(compare=False)  # The constexpr arguments and launch options, for people to read.


def specialise(kernel: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[Variant, list[tuple[str, Any]]]:
    """Returns the variant that `kernel[grid](*args, **kwargs)` needs, and each run-time argument's type and value."""
    if kernel.fn not in _prepared:
        _prepared[kernel.fn] = _prepare(kernel)
    modules, module, binder, constexprs = _prepared[kernel.fn]
    modules = Modules(modules)
    bound, kinds, options = binder(*args, **kwargs)
    constants, multiples_of_16, runtime = [], [], []
    for index, (value, (kind, hint)) in enumerate(zip(bound.values(), kinds, strict=True)):
        for path, leaf, leaf_kind, leaf_hint in _leaves((index,), value, kind, hint):
            if leaf_kind == "constexpr":
                constants.append(f"{path}: {modules.expression(leaf)}")
                continue
            runtime.append((leaf_kind, leaf))
            if leaf_hint == "D":
                multiples_of_16.append(path)
    name = kernel.fn.__name__
    signature = "".join(f"{key!r}: {modules.expression(kind)}, " for key, (kind, _) in zip(bound, kinds, strict=True))
    job = (
        f"{PRELUDE}from {module} import {name} as KERNEL\n"
        f"SIGNATURE = {{{signature}}}\n"
        f"CONSTANTS = {{{', '.join(constants)}}}\n"
        f"MULTIPLES_OF_16 = {multiples_of_16}\n"
        f"OPTIONS = {dict(sorted(options.items()))}\n"
    )
    return Variant(job, name, modules, {key: bound[key] for key in constexprs} | options), runtime


def _prepare(kernel: Any) -> tuple[Modules, str, Callable[..., Any], list[str]]:
    # An interpreted kernel keeps its decorator's arguments, from which we rebuild the JIT's specialisation rules.
    jit = kernel if isinstance(kernel, JITFunction) else JITFunction(kernel.fn, **kernel.kwargs)
    modules = Modules()
    module = modules.add(jit.fn)
    binder = create_function_from_signature(jit.signature, jit.params, BaseBackend)
    return modules, module, binder, [parameter.name for parameter in jit.params if parameter.is_constexpr]


def _leaves(path: tuple[int, ...], value: Any, kind: Any, hint: Any) -> Iterator[tuple[tuple[int, ...], Any, str, Any]]:
    """Flattens a tuple argument, because Triton specialises each of its members separately."""
    if isinstance(kind, tuple):
        for index, member in enumerate(zip(value, kind, hint, strict=True)):
            yield from _leaves((*path, index), *member)
    else:
        yield path, value, kind, hint
