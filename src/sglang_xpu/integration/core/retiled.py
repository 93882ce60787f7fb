"""SGLang's own kernels that run at our tiles. Tiles can decide whether a kernel is right, so they are self-checked too.

A feature declares them as ops in its module `checks`. The hook that changes their tiles asks `allowed` first.
"""

import contextlib
import functools
import importlib
from collections.abc import Iterator

from sglang_xpu import integration, providers
from sglang_xpu.integration.core import feature
from sglang_xpu.ops.core.op import Op
from sglang_xpu.ops.core.spec import Specs
from sglang_xpu.providers.selfcheck.record import Record
from sglang_xpu.providers.selfcheck.trial import Entry, Trial, entries

PROVIDER = "sglang"


def allowed(op: str) -> bool:
    """False once the op has failed the self-check at our tiles."""
    return not providers.is_rejected(op, PROVIDER)


def _ops(modules: list[str]) -> list[Op]:
    return [op for module in modules for op in importlib.import_module(module).OPS]


def suite(modules: list[str], specs: Specs, edges: bool = False) -> Iterator[Entry]:
    """It runs in the checking process, and imports SGLang there."""
    if why := integration.why_inactive():
        raise RuntimeError(why)
    integration.activate()
    return (entry for op in _ops(modules) for entry in entries(op, PROVIDER, op.triton, specs, edges))


def ensure(specs: Specs) -> None:
    """Gives SGLang's tiles back to each kernel that fails at ours."""
    import sglang

    for module in _modules_for(specs):
        with contextlib.closing(Record(functools.partial(suite, [module], specs), sglang.__version__)) as record:
            for op in _ops([module]):
                trials = (Trial(op.name, PROVIDER, case.name) for case in op.checked_cases(specs))
                if failure := record.first_failure(trials):
                    subject = f"{op.name} at our tiles"
                    record.stop_if_strict(subject, failure)
                    providers.reject(op.name, PROVIDER, failure.text)
                    record.warn(subject, failure, "It runs at SGLang's own tiles instead.")


def _modules_for(specs: Specs) -> list[str]:
    """The `checks` of the features that define one of these specs. Tiles that are not in force give no spec."""
    packages = {type(spec).__module__.rpartition(".")[0] for spec in specs}
    return [module for module in feature.modules_named("checks") if module.rpartition(".")[0] in packages]
