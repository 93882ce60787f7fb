"""The self-check compares each op with its reference before serving, because we cannot test on the user's GPU."""

import contextlib
import functools
import logging
import time
from collections.abc import Iterable, Iterator

from sglang_xpu import ops, providers, settings
from sglang_xpu.ops.core import launch
from sglang_xpu.ops.core.spec import Specs
from sglang_xpu.providers.selfcheck.record import Failure, Record
from sglang_xpu.providers.selfcheck.trial import Entry, Suite, entries, offered

logger = logging.getLogger(__name__)


def ensure(specs: Specs, names: Iterable[str], retiled: Suite = tuple) -> None:
    """Checks the implementations that would serve the ops in `names` for these layers, and rejects those that fail.

    A saved outcome is trusted. `retiled` yields the entries for SGLang's Triton kernels that we launch with our own
    tile sizes, by default none. If such a kernel fails, it runs with SGLang's tile sizes.
    """
    began = time.perf_counter()
    with contextlib.closing(Record(functools.partial(_suite, specs, retiled), specs)) as record:
        served = [f"{name}={provider}" for name in names if (provider := _check_op(record, specs, name))]
        _check_retiled(record, retiled)
    logger.info(
        "sglang-xpu: self-check done in %.2f s, running %d cases: %s",
        time.perf_counter() - began,
        record.ran,
        " ".join(served),
    )


def passes(specs: Specs, names: Iterable[str], remedy: str) -> bool:
    """Returns whether our Triton kernels pass for these ops and layers. A failure warns, but rejects nothing."""
    with contextlib.closing(Record(functools.partial(offered, specs), specs)) as record:
        for name in names:
            if run := providers.runnable(name).get("triton"):
                found = entries(ops.declared()[name], "triton", run, specs, edges=False)
                if failure := record.first_failure(entry.trial for entry in found):
                    record.stop_if_strict(subject := f"the triton implementation of {name}", failure)
                    record.warn(subject, failure, remedy)
                    return False
    return True


def _suite(specs: Specs, retiled: Suite) -> Iterator[Entry]:
    yield from offered(specs)
    yield from retiled()


def _check_retiled(record: Record, retiled: Suite) -> None:
    for trial in (entry.trial for entry in retiled()):
        if not providers.is_rejected(trial.op, trial.provider) and (failure := record.first_failure([trial])):
            subject = f"{trial.op} at our tiles"
            record.stop_if_strict(subject, failure)
            providers.reject(trial.op, trial.provider, failure.text)
            record.warn(subject, failure, "It runs at SGLang's own tiles instead.")


def _check_op(record: Record, specs: Specs, name: str) -> str | None:
    """Checks an op's providers, the best first. Returns the one that will serve, or None if no layer uses the op."""
    op = ops.declared()[name]
    if not op.checked_cases(specs):
        return None

    def check(provider: str, ordinary: bool) -> Failure | None:
        found = entries(op, provider, providers.runnable(name)[provider], specs, edges=False)
        return record.first_failure(entry.trial._replace(ordinary=ordinary) for entry in found)

    providers.fit(name, specs)
    while (choice := providers.choice(name)).run and (failure := check(choice.provider, record.ordinary)):
        subject = f"the {choice.provider} implementation of {name}"
        record.stop_if_strict(subject, failure)
        if choice.provider == "torch":
            if failure.lasting and not settings.insists():
                record.stop(subject, failure, "Nothing can replace it. SGLANG_XPU_INSIST=1 serves it all the same.")
            remedy = "Nothing can replace it, so ANSWERS MAY BE WRONG." if failure.lasting else "It serves unchecked."
            record.warn(subject, failure, remedy)
            break
        if not record.ordinary and check(choice.provider, ordinary=True) is None:
            record.ordinary = True
            launch.use_ordinary_launch()
            record.warn(subject, failure, "It is right under Triton's ordinary launch, which all kernels now use.")
            break
        providers.reject(name, choice.provider, f"failed the self-check: {failure.text}")
        record.warn(subject, failure, f"{providers.choice(name).provider} serves {name} instead.")
        if record.checker.unable:  # the next provider could not be checked either
            break
    return providers.choice(name).provider
