"""Every variant of our kernels that the engine launches was self-checked, and was loaded before the first request.

SGLang's own kernels need no variant beyond those of the first request, which the server sends to itself.
"""

import pytest
import transformers

from tests.engine.test_dense import mixed_ranks
from tests.harness import expert_adapters, inside, models, quantised, reference, serve


def llama():
    model = models.llama(num_hidden_layers=1)
    return model, mixed_ranks(model), {}


def moe():
    model = models.qwen3_moe(num_hidden_layers=1)
    return (
        model,
        {"a": models.adapter(model, r=4, target_modules="all-linear"), "b": expert_adapters.fused(model)},
        {"dtype": "bfloat16"},
    )


def qwen3_5():
    model = models.qwen3_5()
    adapters = {name: models.adapter(model, r=rank, target_modules="all-linear") for name, rank in (("a", 2), ("b", 8))}
    return model, adapters, {"max_mamba_cache_size": 400}


def qwen3_5_in_16_bits():
    model, adapters, options = qwen3_5()
    return model, adapters, options | {"dtype": "float16"}


def qwen3_5_moe_in_int4():
    model = models.qwen3_5_moe()
    adapter = models.adapter(model, r=4, target_modules=[*models.LINEAR, "in_proj_qkv", "in_proj_z", "out_proj"])
    return model, {"a": adapter}, {"max_mamba_cache_size": 400, "quantization": "int4"}


def _plain(model, **options):
    return model, {"a": models.adapter(model, r=4, target_modules=["q_proj", "o_proj"])}, options


def qwen3():
    return _plain(models.qwen3())


def gemma2():
    config = transformers.Gemma2Config(**models.SIZES, head_dim=32, hidden_act="gelu_pytorch_tanh", sliding_window=256)
    return _plain(models.tiny(config), dtype="bfloat16")


def gemma3():
    return _plain(models.tiny(transformers.Gemma3TextConfig(**models.SIZES, head_dim=32)), dtype="bfloat16")


def biased_moe():
    return _plain(models.glm4_moe())


def int4():
    model = models.llama(num_hidden_layers=1)
    return model, mixed_ranks(model), {"quantization": "int4"}


def quantised_moe():
    """Its layers differ in format."""
    others = {"fp8-block": "[qkv]_proj", "w8a8": "o_proj"}
    made = quantised.compressed(
        quantised.qwen3_moe(num_hidden_layers=1, moe_intermediate_size=64), "w4a16-act-order", **others
    )
    return made.folder, {"a": models.adapter(made.twin, r=4, target_modules=["q_proj", "o_proj"])}, {}


@pytest.mark.parametrize(
    ("build", "graphs"),
    [
        *((build, False) for build in (llama, moe, qwen3_5)),
        *(pytest.param(build, False, marks=pytest.mark.full) for build in (qwen3, gemma2, gemma3, biased_moe)),
        *(pytest.param(build, False, marks=pytest.mark.full) for build in (int4, quantised_moe, qwen3_5_moe_in_int4)),
        pytest.param(qwen3_5_in_16_bits, False, marks=[pytest.mark.full, pytest.mark.simulator]),
        *(pytest.param(build, True, marks=pytest.mark.full) for build in (llama, qwen3_5)),
    ],
)
def test_no_length_or_batch_needs_a_kernel_that_was_not_checked(build, graphs):
    """The last batch is too large for the fused LoRA kernel."""
    model, adapters, options = build()
    first, last = min(adapters), max(adapters)
    sizes = {"max_running_requests": 72, "max_total_tokens": 16384, "chunked_prefill_size": 8192}  # each fills a page
    with serve(model, adapters=adapters, graphs=graphs, **sizes, **options) as engine:

        def ask(names, length, flush=True):
            prompts = [reference.prompt(length, seed) for seed in range(len(names))]
            engine.generate(input_ids=prompts, lora_path=names, sampling_params={"max_new_tokens": 2})
            if flush:
                engine.flush_cache()

        with engine.recording() as ran:
            ask([None], 3, flush=False)  # so that the next one's slots start at an odd place
            warm = engine.since_launch().others
            for length in 1, 2, 16, 33, 130:
                ask([last], length)
            ask([*adapters, None], 19)
            ask([first, last] * 34, 1)
        launched, (checked,) = engine.since_launch().variants, engine.in_workers(inside.checked_variants)
    assert {"lora_shrink_expand_row", "lora_expand_tile"} <= ran.kernels.keys()
    assert launched and launched <= checked, "\n".join(launched - checked)
    assert not ran.variants, "\n".join(ran.variants)
    assert warm and ran.others <= warm, "\n".join(ran.others - warm)
