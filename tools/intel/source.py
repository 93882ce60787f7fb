"""Extracts a kernel, and everything that it calls, as Python source that another Triton can import.

Intel's Triton and ours cannot share a process, and neither torch nor SGLang should be imported for each compile.
Each function becomes one module, named after its content and its imports, so the name also keys the cache.
"""

import ast
import dataclasses
import hashlib
import inspect
import textwrap
from collections.abc import Callable, Iterable
from pathlib import Path
from types import ModuleType
from typing import Any

import triton.language as tl
from triton.runtime import KernelInterface
from triton.runtime.jit import ConstexprFunction

PRELUDE = "from math import inf, nan\nimport triton\nimport triton.language as tl\n"


class Modules(dict[str, str]):
    """The text of each module, by name."""

    def expression(self, value: Any) -> str:
        """Returns source that rebuilds a compile-time value after PRELUDE, and adds the functions that it needs."""
        if isinstance(value, KernelInterface):
            return f"__import__({self.add(value.fn)!r}).{value.fn.__name__}"
        if isinstance(value, ConstexprFunction):
            return f"__import__({self.add(value.fn, 'constexpr_function')!r}).{value.fn.__name__}"
        if isinstance(value, tl.constexpr):
            return f"tl.constexpr({self.expression(value.value)})"
        if isinstance(value, tl.dtype):
            return f"tl.dtype({value.name!r})"
        if isinstance(value, ModuleType) and value.__name__.partition(".")[0] in ("triton", "math"):
            return f"__import__('importlib').import_module({value.__name__!r})"
        if isinstance(value, type) and hasattr(value, "_fields"):
            return f"__import__('collections').namedtuple({value.__name__!r}, {value._fields})"
        if hasattr(value, "_fields"):
            return f"{self.expression(type(value))}(*{self.expression(tuple(value))})"
        if dataclasses.is_dataclass(value) and not isinstance(value, type):
            properties = [name for name, _ in inspect.getmembers(type(value), lambda item: isinstance(item, property))]
            names = [*(field.name for field in dataclasses.fields(value)), *properties]
            record = f"__import__('dataclasses').make_dataclass({type(value).__name__!r}, {names}, frozen=True)"
            return f"{record}(*{self.expression(tuple(getattr(value, name) for name in names))})"
        if isinstance(value, tuple):
            return f"({''.join(f'{self.expression(item)}, ' for item in value)})"
        if value is None or isinstance(value, bool | int | float | str):
            return repr(value)
        raise TypeError(
            f"{value!r} cannot be handed to Intel's Triton: use constants, dtypes, records and jit functions"
        )

    def add(self, function: Callable[..., Any], decorator: str = "jit") -> str:
        """Adds a kernel's plain Python function, and returns the name of its module."""
        tree = ast.parse(textwrap.dedent(inspect.getsource(function))).body[0]
        assert isinstance(tree, ast.FunctionDef)
        tree.decorator_list, tree.returns = [], None
        if decorator != "jit":  # Triton evaluates the annotations of a jit function's parameters, and of no others.
            for parameter in tree.args.args:
                parameter.annotation = None
        scope = function.__globals__ | inspect.getclosurevars(function).nonlocals
        names = {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)} - {*function.__code__.co_varnames}
        bindings = "".join(f"{name} = {self.expression(scope[name])}\n" for name in sorted(names & scope.keys()))
        text = f"{PRELUDE}{bindings}\n@triton.{decorator}\n{_without_prose(tree)}\n"
        name = f"{function.__name__}_{hashlib.sha256(text.encode()).hexdigest()[:16]}"
        self[name] = text
        return name


def digest(paths: Iterable[Path]) -> str:
    """Returns a hash of the code in these Python files."""
    return hashlib.sha256(
        "".join(_without_prose(ast.parse(path.read_text())) for path in sorted(paths)).encode()
    ).hexdigest()


def _without_prose(tree: ast.AST) -> str:
    """Returns code without its comments and docstrings, so that an edit to those costs no compile."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef) and ast.get_docstring(node):
            node.body = node.body[1:] or [ast.Pass()]
    return ast.unparse(tree)
