"""Once a server has warmed up, no request makes Triton compile one of our kernels."""

import pytest

from tests import moe_models
from tests.engine import hybrid
from tests.engine.test_dense import mixed_ranks
from tests.harness import models, reference, serve


def llama():
    model = models.llama(num_hidden_layers=1)
    return model, mixed_ranks(model), {}


def moe():
    model = moe_models.qwen3_moe(num_hidden_layers=1)
    return model, {"a": models.adapter(model, r=4, target_modules="all-linear"), "b": moe_models.fused(model)}, {}


def qwen3_5():
    model = hybrid.text_model()
    adapters = {name: models.adapter(model, r=rank, target_modules="all-linear") for name, rank in (("a", 2), ("b", 8))}
    return model, adapters, {"max_mamba_cache_size": 400}


@pytest.mark.parametrize(
    ("build", "graphs"),
    [
        (llama, False),
        *(pytest.param(*each, marks=pytest.mark.full) for each in [(llama, True), (moe, False), (qwen3_5, False)]),
    ],
)
def test_no_length_or_batch_needs_a_new_kernel(build, graphs):
    """The warm-up is the server's: one short request for the base model. The last batch is past the fused kernel's."""
    model, adapters, options = build()
    first, *_, last = adapters
    with serve(model, adapters=adapters, graphs=graphs, max_running_requests=72, **options) as engine:

        def ask(names, length):
            prompts = [reference.prompt(length, seed) for seed in range(len(names))]
            engine.generate(input_ids=prompts, lora_path=names, sampling_params={"max_new_tokens": 2})
            engine.flush_cache()

        ask([None], 3)
        warm = engine.since_launch().variants
        with engine.recording() as ran:
            for length in 1, 2, 16, 33, 130:
                ask([last], length)
            ask([*adapters, None], 19)
            ask([first, last] * 34, 1)
    assert {"lora_fused_row", "lora_expand_tile"} <= ran.kernels.keys()
    assert warm
    assert not ran.variants, "\n".join(ran.variants)
