"""A compiled kernel, and the call that launches it.

The call takes what Intel's launcher takes. That one trusts its caller to keep to what the kernel was specialised for,
so on a card a breach gives wrong values. Here it raises.
"""

import functools
import itertools
import operator
import threading
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import torch
import triton.language as tl
from torch import Tensor
from triton.runtime import interpreter
from triton.runtime.errors import InterpreterError

from sglang_xpu.simulator import addresses, cards, graphs, language, memory, streams

_one_at_a_time = threading.Lock()  # the interpreter keeps the program's index in a global


class Parameter(NamedTuple):
    name: str
    kind: Any  # Triton's word for its type, such as "*fp16", "i32" or "constexpr"
    detail: Any  # a constant's value, or "D" for a multiple of 16
    dtype: Any  # of the tensor that it was compiled for, or a number's class; None for a constexpr


class Compiled:
    """What `kernel[grid](...)` returns. As in Triton, `function` is None until `run` has been asked for."""

    def __init__(self, kernel: Any, parameters: list[Parameter]) -> None:
        self.name = kernel.__name__
        self.function: object | None = None
        self.packed_metadata = SimpleNamespace(name=self.name)
        self._kernel, self._parameters, self._place = kernel, parameters, cards.selected.index

    @property
    def run(self) -> Callable[..., None]:
        self.function = self.function or object()
        return self._launch

    def _launch(self, *call: Any) -> None:
        x, y, z, stream, function, metadata, about, before, after, *args = call
        grid = tuple(_integer(size, "i32") for size in (x, y, z))
        if function is not self.function or metadata is not self.packed_metadata:
            raise ValueError(f"{self.name} was launched with another kernel's function or metadata.")
        if streams.places.get(stream) != self._place:
            raise ValueError(f"{self.name} is loaded on xpu:{self._place}, and {stream!r} is not a queue of that GPU.")
        if len(args) != len(self._parameters):
            raise TypeError(
                f"{self.name} takes {len(self._parameters)} arguments with its constexprs, not {len(args)}."
            )
        with torch._C.DisableTorchFunction():
            values = {item.name: self._value(item, given) for item, given in zip(self._parameters, args, strict=True)}
        addresses.forget()
        if before is not None:
            before(about)
        if recorder := graphs.capturing():
            recorder.steps.append(functools.partial(self._interpret, grid, values))
        else:
            self._interpret(grid, values)
        if after is not None:
            after(about)

    def _value(self, parameter: Parameter, given: Any) -> Any:
        """An argument as the kernel sees it."""
        _, kind, detail, _ = parameter
        if kind == "constexpr":
            if given is not detail and (isinstance(given, Tensor) or given != detail):
                raise self._stale(parameter, f"the constant {detail!r}", repr(given))
            # Triton makes a constant of an integer that is 1 too. Python's arithmetic on it would not be the kernel's.
            return language.scalar(1, tl.int32) if parameter.dtype is int else given
        if not isinstance(kind, str) or kind.startswith("tensordesc"):
            for tensor in memory.tensors_in((getattr(given, "base", given),)):
                self._reach(parameter, memory.storage_of(tensor))
            return interpreter._implicit_cvt(given)
        if kind.startswith(("fp", "bf")):
            return language.scalar(given * 1.0, language.SCALAR_TYPES.get(kind, tl.float32))
        number = self._address(parameter, given) if kind[0] == "*" else _integer(given, kind)
        if detail == "D" and number % 16:
            raise self._stale(parameter, "a multiple of 16", hex(number))
        return language.scalar(number, _type(kind))

    def _address(self, parameter: Parameter, given: Any) -> int:
        if given is None:
            return 0
        if isinstance(given, int):
            address, origins = given % 2**64, addresses.origins(given)
            if 0 < address < addresses.HIGH:
                raise self._unreachable(parameter, memory.HOST)
        elif hasattr(given, "data_ptr"):
            tensor = given if isinstance(given, Tensor) else given.base
            address, origins = given.data_ptr(), [(given.dtype, memory.storage_of(tensor))]
        else:
            raise TypeError(f"Pointer argument `{parameter.name}` must be either uint64 or have data_ptr method")
        if origins and all(dtype != parameter.dtype for dtype, _ in origins):
            raise self._stale(parameter, str(parameter.dtype), str(origins[0][0]))
        if address and origins:
            self._reach(parameter, origins[0][1])
        return address and address | addresses.HIGH

    def _reach(self, parameter: Parameter, storage: Any) -> None:
        if (place := memory.place_of_storage(storage)) != self._place and storage.nbytes():
            raise self._unreachable(parameter, place)
        if recorder := graphs.capturing():
            recorder.borrow(storage, f"`{parameter.name}` of {self.name}")

    def _unreachable(self, parameter: Parameter, place: int) -> ValueError:
        return ValueError(
            f"Pointer argument `{parameter.name}` of {self.name} cannot be accessed from Triton: it is on "
            f"{memory.name_of(place)}, and the launch on xpu:{self._place}."
        )

    def _stale(self, parameter: Parameter, expected: str, given: str) -> ValueError:
        return ValueError(f"`{parameter.name}` of {self.name} was compiled as {expected}, and launched with {given}.")

    def _interpret(self, grid: tuple[int, ...], values: dict[str, Any]) -> None:
        function, builder = self._kernel.rewrite(), interpreter.interpreter_builder
        # A device does not warn about its masked lanes.
        with _one_at_a_time, np.errstate(all="ignore"), torch._C.DisableTorchFunction():
            builder.set_grid_dim(*grid)
            for builder.grid_idx in itertools.product(*map(range, grid)):
                try:
                    function(**values)
                except Exception as error:
                    raise InterpreterError(f"{self.name}, program {builder.grid_idx}: {error!r}") from error


@functools.cache
def _type(kind: str) -> Any:
    return tl.str_to_ty(kind, None)


def _integer(given: Any, kind: str) -> int:
    """Python's argument parser checks the range of a signed integer, and cuts an unsigned one to size."""
    number, bits = operator.index(given), int(kind[1:])
    if kind[0] == "u":
        return number % 2**bits
    if not -(2 ** (bits - 1)) <= number < 2 ** (bits - 1):
        raise OverflowError(f"{number} does not fit a signed integer of {bits} bits.")
    return number
