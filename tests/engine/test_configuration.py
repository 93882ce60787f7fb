"""A configuration means what transformers says it means, and an embedding what its own files say."""

import json
import shutil
from pathlib import Path

import pytest
import torch
import transformers as hf

from tests.harness import QUICK, TOLERANCE, EngineError, in_child, models, reference, serve
from tests.harness.arguments import resolved

pytestmark = pytest.mark.full

SIZES = models.SIZES | {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
TEXTS = ["A man is eating food.", "A man is eating food on a train that crosses the plains at night.", "Hi"]


def llama(**rope):
    return models.llama(rope_parameters={"rope_theta": 100.0} | rope)


def phi():
    factors = {"short_factor": [1 + n / 8 for n in range(8)], "long_factor": [2.0 + n for n in range(8)]}
    rope = {"rope_type": "longrope", "rope_theta": 100.0, "attention_factor": 1.1} | factors
    return models.tiny(hf.Phi3Config(**SIZES, original_max_position_embeddings=32, rope_parameters=rope))


@pytest.mark.parametrize(
    "build",
    [
        lambda: models.tiny(
            hf.Exaone4Config(**SIZES, head_dim=16, sliding_window=8, layer_types=["sliding_attention"] * 2)
        ),
        lambda: llama(rope_type="dynamic", factor=4.0),
    ],
    ids=["a theta that transformers 5 has moved", "dynamic"],
)
def test_rope(build):
    with serve(build(), env=QUICK) as engine:
        assert engine.compare([None], [reference.prompt(40)]).error < TOLERANCE


def test_dynamic_rope_is_refused_past_the_model_s_own_length():
    model = llama(rope_type="dynamic", factor=4.0)
    assert in_child(resolved, "Engine", model, {}, ["context_length"])[0] == {"context_length": 512}
    with pytest.raises(EngineError, match=r'rope_type is "dynamic".*--context-length 512'):
        in_child(resolved, "Engine", model, {"context_length": 513})


def test_a_model_that_is_known_to_be_wrong_starts_only_if_the_user_insists(tmp_path):
    hf.Llama4TextConfig(architectures=["Llama4ForCausalLM"]).save_pretrained(tmp_path)
    with pytest.raises(EngineError, match=r"wrongly for Llama4ForCausalLM.*SGLANG_XPU_INSIST=1"):
        in_child(resolved, "Engine", str(tmp_path), {})
    assert "answers wrongly" in in_child(resolved, "Engine", str(tmp_path), {}, env={"SGLANG_XPU_INSIST": "1"})[1]


def test_each_request_takes_its_own_table_of_longrope():
    """The cache must not hand a short one's start to a long one. The prompt of 30 tokens outgrows its table."""
    words, network = reference.prompt(50), reference.load_network(phi())
    with serve(phi(), env=QUICK, graphs=True, chunked_prefill_size=16) as engine:
        for prompts in [words[:17], words], [words[:30], words[:45], words[:19]]:
            sampling = {"temperature": 0, "max_new_tokens": 6, "ignore_eos": True}
            outputs = engine.generate(input_ids=prompts, sampling_params=sampling, return_logprob=True)
            for ids, output in zip(prompts, outputs, strict=True):
                served, new, _ = zip(*output["meta_info"]["output_token_logprobs"], strict=True)
                steps = [reference.forward(network, reference.text([*ids, *new[:step]]))[-1] for step in range(6)]
                right = [step[token].item() for step, token in zip(steps, new, strict=True)]
                assert list(served) == pytest.approx(right, abs=TOLERANCE), len(ids)
    long, short = (output["meta_info"]["cached_tokens"] for output in outputs[1:])
    assert (long, short) == (32, 16)  # so both came from the cache, in pages of 16


@pytest.mark.simulator
@pytest.mark.parametrize("model", ["sentence-transformers/all-MiniLM-L6-v2", "intfloat/e5-small-v2"])
def test_real_embeddings_are_the_mean_that_their_files_ask_for(model):
    """With no flag. The second text begins as the first, which an encoder must not take from a cache."""
    with serve(model, env=QUICK, skip_tokenizer_init=False) as engine:
        served = torch.tensor([engine.encode(text)["embedding"] for text in TEXTS])
    network, words = hf.AutoModel.from_pretrained(model), hf.AutoTokenizer.from_pretrained(model)
    with torch.no_grad():
        right = torch.cat([network(**words(text, return_tensors="pt")).last_hidden_state.mean(1) for text in TEXTS])
    assert (served - torch.nn.functional.normalize(right)).abs().max() < 1e-5


@pytest.mark.simulator
def test_a_real_reranker_scores_pairs():
    model, pairs = "cross-encoder/ms-marco-MiniLM-L6-v2", [["Who is eating?", text] for text in TEXTS]
    with serve(model, env=QUICK, skip_tokenizer_init=False) as engine:
        served = torch.tensor([output["embedding"] for output in engine.rerank(pairs)]).flatten()
    network, words = reference.load_network(model), hf.AutoTokenizer.from_pretrained(model)
    with torch.no_grad():
        right = torch.cat([network(**words(*pair, return_tensors="pt")).logits[0] for pair in pairs])
    assert (served - right).abs().max() < TOLERANCE


@pytest.mark.parametrize(
    ("modules", "saved", "cause"),
    [
        (["Pooling"], {"pooling_mode_max_tokens": True}, "pooling_mode max"),
        (["Pooling", "Dense"], {}, "a Dense module"),
    ],
)
def test_pooling_that_sglang_lacks_is_refused_by_name(modules, saved, cause, tmp_path):
    folder = Path(shutil.copytree(models.llama(), tmp_path / "model"))
    listed = [{"type": f"sentence_transformers.models.{name}", "path": name} for name in modules]
    (folder / "modules.json").write_text(json.dumps(listed))
    (folder / "Pooling").mkdir()
    (folder / "Pooling/config.json").write_text(json.dumps(saved))
    with pytest.raises(EngineError, match=cause):
        in_child(resolved, "Engine", str(folder), {"is_embedding": True})
