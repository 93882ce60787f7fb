"""A place where we touch SGLang, as data."""

import inspect
import pkgutil
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

Kind = Literal["replace", "around", "before", "after", "register", "rely"]

_STARS: dict[Any, str] = {inspect.Parameter.VAR_POSITIONAL: "*", inspect.Parameter.VAR_KEYWORD: "**"}


@dataclass(frozen=True)
class Seam:
    """The first four kinds go through SGLang's hook registry, and `hook` is as it defines them.

    "register" calls `hook(target)` once, to use one of SGLang's own registries. "rely" has no hook: it only checks
    something that we call or subclass.
    """

    target: str  # a dotted path
    signature: str | None  # its parameters' names, such as "self, x, *args, **kwargs"; None if it is not callable
    kind: Kind
    reason: str
    until: str  # the change in SGLang that would let this seam go
    hook: Callable[..., Any] | None = None
    family: str | None = None  # not applied when SGLANG_XPU_PROVIDER leaves this family of ops to SGLang

    def resolve(self) -> Any:
        # Not resolve_name(target): a package may export a function under the name of the module that holds it.
        owner, _, name = self.target.rpartition(".")
        return getattr(pkgutil.resolve_name(owner), name)

    def problem(self) -> str | None:
        """How the installed SGLang differs from what this seam expects."""
        try:
            target = self.resolve()
        except Exception as error:
            return f"it cannot be imported ({type(error).__name__}: {error})"
        if self.signature is not None and (found := parameters(target)) != self.signature:
            return f"it takes ({found}), not ({self.signature})"
        return None


def parameters(function: Callable[..., Any]) -> str:
    found = inspect.signature(function).parameters.values()
    return ", ".join(_STARS.get(item.kind, "") + item.name for item in found)
