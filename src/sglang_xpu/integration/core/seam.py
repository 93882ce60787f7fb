"""A place where we touch SGLang, as data."""

import ast
import dis
import hashlib
import inspect
import pkgutil
import textwrap
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Literal

Kind = Literal["replace", "around", "before", "after", "register", "rely", "attribute"]
HOOKS = ("replace", "around", "before", "after")
PUBLIC = "SGLang makes it part of a stable interface."

_STARS: dict[Any, str] = {inspect.Parameter.VAR_POSITIONAL: "*", inspect.Parameter.VAR_KEYWORD: "**"}


@dataclass(frozen=True)
class Seam:
    """The kinds in HOOKS go through SGLang's hook registry, and `hook` is as that defines them.

    "register" calls `hook(target)` once, to use one of SGLang's own registries. The last two kinds have no hook: "rely"
    checks something that we call or subclass, and "attribute" checks that a class gives its instances that attribute.
    """

    target: str  # a dotted path
    signature: str | None  # its parameters' names, such as "self, x, *args, **kwargs"; None leaves them unchecked
    kind: Kind
    reason: str
    until: str  # the change in SGLang that would let this seam go
    hook: Callable[..., Any] | None = None
    serves: str | None = None  # an op or a family. If SGLANG_XPU_PROVIDER leaves that to SGLang, the seam stays out.
    body: str | None = None  # the target's `digest`, where we do its work in its place or depend on how it works
    names: tuple[str, ...] = ()  # private attributes that this body sets on other objects, and that we read

    def resolve(self) -> Any:
        return getattr(self._owner(), self.target.rpartition(".")[2])

    def _owner(self) -> Any:
        # Not resolve_name(target): a package may export a function under the name of the module that holds it.
        return pkgutil.resolve_name(self.target.rpartition(".")[0])

    def problem(self) -> str | None:
        """How the installed SGLang differs from what this seam expects."""
        try:
            if self.kind == "attribute":
                return None if _sets(self._owner(), self.target.rpartition(".")[2]) else "its class no longer sets it"
            target = self.resolve()
            target = getattr(target, "fn", target)  # a Triton kernel's function
            if self.signature is not None and (found := parameters(target)) != self.signature:
                return f"it takes ({found}), not ({self.signature})"
            if self.body is not None and (found := digest(target)) != self.body:
                return f"its body has changed: the digest is {found}, not {self.body}"
        except Exception as error:
            return f"it cannot be read ({type(error).__name__}: {error})"
        return None


def relies_on(target: str, signature: str | None, reason: str, **more: Any) -> Seam:
    """A record with no hook, for something of SGLang's that we call or imitate."""
    return Seam(target, signature, "rely", reason, PUBLIC, **more)


def parameters(function: Callable[..., Any]) -> str:
    found = inspect.signature(function).parameters.values()
    return ", ".join(_STARS.get(item.kind, "") + item.name for item in found)


def digest(function: Callable[..., Any]) -> str:
    """Changes with a function's code, but not with its comments, its docstring, its layout or Python's version."""
    (definition,) = ast.parse(textwrap.dedent(inspect.getsource(function))).body
    if isinstance(definition, ast.FunctionDef | ast.AsyncFunctionDef) and ast.get_docstring(definition):
        del definition.body[0]
    return hashlib.sha256(" ".join(_words(definition)).encode()).hexdigest()[:10]


def _words(node: Any) -> Iterator[str]:
    """Not `ast.dump`, whose output differs between versions of Python."""
    if isinstance(node, ast.AST):
        yield f"{type(node).__name__}("
        for name, value in ast.iter_fields(node):
            if value not in (None, []):
                yield name
                yield from _words(value)
        yield ")"
    elif isinstance(node, list):
        for item in node:
            yield from _words(item)
    else:
        yield repr(node)


def _sets(owner: type, name: str) -> bool:
    methods = [inspect.unwrap(method) for _, method in inspect.getmembers(owner, inspect.isfunction)]
    steps = (step for method in methods if name in method.__code__.co_names for step in dis.get_instructions(method))
    return any((step.opname, step.argval) == ("STORE_ATTR", name) for step in steps)
