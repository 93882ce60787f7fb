"""We cannot test on the user's GPU, so the plugin does: before an op serves, it is compared with its reference."""

import contextlib
import functools
import logging
import time
from collections.abc import Iterable

from sglang_xpu import ops, providers, settings
from sglang_xpu.ops.core import launch
from sglang_xpu.ops.core.spec import Specs
from sglang_xpu.providers.selfcheck.checker import Checker
from sglang_xpu.providers.selfcheck.saved import Failures, Saved
from sglang_xpu.providers.selfcheck.trial import Trial, offered

logger = logging.getLogger(__name__)


class Failed(RuntimeError):
    pass


def ensure(specs: Specs, names: Iterable[str]) -> None:
    """Checks what would serve these ops for these layers, and rejects what fails. It trusts a saved outcome."""
    began = time.perf_counter()
    with contextlib.closing(_Check(specs)) as check:
        served = [f"{name}={provider}" for name in names if (provider := check.settle(name))]
    logger.info(
        "sglang-xpu: self-check done in %.2f s, running %d cases: %s",
        time.perf_counter() - began,
        check.ran,
        " ".join(served),
    )


class _Check:
    def __init__(self, specs: Specs) -> None:
        self.specs = specs
        self.saved = Saved()
        self.known = self.saved.read()
        self.learnt: Failures = {}
        self.checker = Checker(functools.partial(offered, specs))
        self.ordinary = False
        self.ran = 0

    def close(self) -> None:
        self.checker.close()
        if self.learnt:
            self.saved.add(self.learnt)

    def settle(self, name: str) -> str | None:
        """The provider that serves the op in the end, or None if the model has no use for it."""
        cases = [case.name for case in ops.declared()[name].checked_cases(self.specs)]
        if not cases:
            return None
        providers.fit(name, self.specs)
        while (choice := providers.choice(name)).run:
            provider = choice.provider
            failure, lasting = self._first_failure(name, provider, cases, self.ordinary)
            if failure is None:
                break
            problem = f"the {provider} implementation of {name} failed the self-check: {failure}"
            if settings.strict():
                raise Failed(f"sglang-xpu: {problem}. SGLANG_XPU_STRICT stops the launch. {self._advice(lasting)}")
            if provider == "torch":
                remedy = "Nothing can replace it, so ANSWERS MAY BE WRONG." if lasting else "It serves unchecked."
                self._warn(problem, remedy, lasting)
                break
            if lasting and not self.ordinary and self._first_failure(name, provider, cases, True)[0] is None:
                self.ordinary = True
                launch.use_ordinary_launch()
                self._warn(problem, "It is right under Triton's ordinary launch, which all kernels now use.", lasting)
                break
            providers.reject(name, provider, f"failed the self-check: {failure}")
            self._warn(problem, f"{providers.choice(name).provider} serves {name} instead.", lasting)
            if not lasting:  # it would fare no better with the next one
                return providers.choice(name).provider
        return choice.provider

    def _first_failure(self, name: str, provider: str, cases: list[str], ordinary: bool) -> tuple[str | None, bool]:
        for case in cases:
            trial = Trial(name, provider, case, ordinary)
            failure, lasting = self.known.get(trial), True
            if trial not in self.known:
                if not self.ran:
                    logger.info("sglang-xpu: checking the kernels on this GPU. Later starts will skip this.")
                self.ran += 1
                failure, _, lasting = self.checker.check(trial)
                if lasting:
                    self.learnt[trial] = failure
            if failure:
                return f"{failure}, on [{case}]" if lasting else failure, lasting
        return None, True

    def _warn(self, problem: str, remedy: str, lasting: bool) -> None:
        logger.warning("sglang-xpu: %s. %s %s", problem, remedy, self._advice(lasting))

    def _advice(self, lasting: bool) -> str:
        again = f"to check again, delete {self.saved.path}" if lasting else "the next start checks again"
        return f"`sglang-xpu doctor` looks for a cause; {again}."
