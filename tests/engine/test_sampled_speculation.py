"""Speculation at a temperature draws from the model's own distribution."""

import pytest
import torch

from tests.engine import draws
from tests.engine.test_qwen3_5 import CHAIN, POOL, TREE
from tests.harness import ON_GPU, drafts, models, reference, serve

# With only three tokens to choose from, drafts are often accepted and the distribution can be told from few draws.
SETTINGS = {"temperature": 2.0, "top_k": 3}
QUICK = {"SGLANG_XPU_PROVIDER": "torch,sampling=triton"}


def ngram(**options):
    """The vocabulary is so small that the text repeats, and its n-grams make drafts."""
    options = {"speculative_algorithm": "NGRAM", "speculative_num_draft_tokens": 4} | options
    return models.llama(num_hidden_layers=1, vocab_size=8), options


def dflash(**options):
    """In so small a vocabulary, some of a random draft's tokens are accepted."""
    model = models.llama(num_hidden_layers=2, vocab_size=8)
    return model, drafts.dflash(model) | options


def mtp(shape):
    return models.qwen3_5_with_draft(), {"speculative_algorithm": "NEXTN", **shape, **POOL}


def surprises(model, prompts, outputs):
    """Pearson's statistic for how often the three likeliest tokens came, and what greedy tokens would have given."""
    seen, expected = torch.zeros(3), torch.zeros(3)
    for prompt, output in zip(prompts, outputs, strict=True):
        for logits, token in zip(draws.logits(model, prompt, output), output["output_ids"], strict=True):
            probabilities, tokens = draws.distribution(logits, **SETTINGS).topk(3)
            seen += tokens == token
            expected += probabilities
    assert seen.sum() >= expected.sum() - (2.5 if ON_GPU else 0.5), "a token came from outside the top three"
    greedy = torch.tensor([expected.sum(), 0, 0])
    return [((counts - expected) ** 2 / expected).sum() for counts in (seen, greedy)]


@pytest.mark.parametrize(
    "build",
    [
        pytest.param(ngram, id="NGRAM", marks=pytest.mark.full),
        pytest.param(dflash, id="DFLASH"),
        pytest.param(lambda: mtp(TREE), id="MTP tree"),
        pytest.param(lambda: mtp(CHAIN), id="MTP chain", marks=pytest.mark.full),
        pytest.param(lambda: ngram(tp_size=2), id="NGRAM on two GPUs", marks=[pytest.mark.full, pytest.mark.simulator]),
        pytest.param(
            lambda: dflash(tp_size=2), id="DFLASH on two GPUs", marks=[pytest.mark.full, pytest.mark.simulator]
        ),
    ],
)
def test_tokens_have_the_model_s_distribution(build):
    model, options = build()
    prompts = [[token % 8 for token in reference.prompt(6, seed)] for seed in range(6)]
    settings = [SETTINGS | {"sampling_seed": 7}, {"temperature": 0}, {"min_p": 0.7, "sampling_seed": 8}]
    with serve(model, env=QUICK, **options) as engine:
        unseeded = draws.generate(engine, prompts[:3], [SETTINGS] * 3, 14)
        seeded = draws.generate(engine, prompts[3:], settings, 8)
        assert engine.since_launch().kernels["sampling_choose"] and "greedily" not in engine.log
    ours, greedy = surprises(model, prompts[:3], unseeded)
    assert ours < 13.8 < greedy  # with 2 degrees of freedom, one right run in 1,000 is above it
    assert draws.departures(model, prompts[3:], settings, seeded) == 0
    assert min(output["meta_info"]["spec_verify_ct"] for output in unseeded) < 13, "drafts were accepted"
