"""The real SGLang on each simulated card, with the flags that a user sets: none."""

import pytest

from sglang_xpu import device, simulator
from tests.harness import NO_FLAGS, TOLERANCE, models, serve

pytestmark = pytest.mark.simulator


@pytest.mark.parametrize("card", ["igpu"])
def test_a_llama(card):
    with serve(models.llama(), card=card, **NO_FLAGS) as engine:
        assert engine.in_workers(lambda _: device.current().name) == [simulator.CARDS[card].name]
        assert engine.compare([None]).error < TOLERANCE
