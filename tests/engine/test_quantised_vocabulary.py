"""A quantised head or embedding is held once, in its codes, and gives the answers of its dequantised twin."""

import functools
import shutil

import pytest
import torch
import transformers

from sglang_xpu import integration
from tests.harness import (
    QUICK,
    TOLERANCE,
    TORCH,
    EngineError,
    drafts,
    full,
    in_child,
    models,
    quantised,
    reference,
    serve,
)
from tests.harness.child import Child
from tests.harness.quantised_loading import load

two_gpus = functools.partial(pytest.param, marks=[pytest.mark.full, pytest.mark.simulator])

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"
VOCABULARY = ["embed_tokens", "lm_head"]
PROMPTS = [reference.prompt(9), reference.prompt(4, seed=1)]


def untied():
    """SGLang pads this vocabulary to 320."""
    return quantised.llama(vocab_size=300)


def tied():
    return quantised.llama(vocab_size=300, tie_word_embeddings=True)


def granite():
    return models.tiny(transformers.GraniteConfig(**models.TIED, logits_scaling=4.0, embedding_multiplier=3.0))


def gemma4():
    return models.published("Gemma 4")


def prepared(model, scheme, **options):
    """Returns the folder to serve, its twin and its flags."""
    if scheme in quantised.SCHEMES:
        return *quantised.compressed(model, scheme, also=VOCABULARY), options
    twin = quantised.rounded(model, scheme, options.get("tp_size", 1), dtype="float32")
    return model, twin, options | {"quantization": scheme, "dtype": "float32"}


@pytest.fixture(scope="module")
def loads():
    with Child() as child:
        yield functools.partial(child.call, load)


@pytest.mark.simulator
@pytest.mark.parametrize(
    ("build", "scheme", "formats"),
    [
        (untied, "int4", {HEAD: "int8"}),
        (tied, "fp8", {EMBEDDING: "int8"}),
        (untied, "w4a16-act-order", dict.fromkeys((EMBEDDING, HEAD), "int4/64+zeros+order")),
        (tied, "nvfp4a16", {EMBEDDING: "nvfp4/16"}),
        (models.gemma2, "fp8", {EMBEDDING: "int8"}),  # it builds no head
        (models.gemma3, "fp8", {EMBEDDING: "int8"}),  # its embedding is a torch.nn.Embedding
    ],
)
def test_each_gpu_holds_its_rows_once(loads, build, scheme, formats):
    folder, twin, options = prepared(build(), scheme, tp_size=2)
    for rank in range(2):
        ours, theirs = loads(folder, rank, **options), loads(twin, rank, tp_size=2)
        assert {name: held for name, held in ours.formats.items() if name in (EMBEDDING, HEAD)} == formats
        torch.testing.assert_close(ours.weights, theirs.weights, rtol=1e-6, atol=0)


@pytest.mark.simulator
@pytest.mark.parametrize("tie", [False, True])
def test_the_card_never_holds_the_head_in_16_bits(loads, tie):
    model = quantised.llama(vocab_size=200_000, tie_word_embeddings=tie)
    found, in_16_bits = loads(model, dtype="float16", quantization="int4"), 2 * 200_000 * 128
    embedding = 0 if tie else in_16_bits
    assert 0.5 * in_16_bits < found.final - embedding < 0.55 * in_16_bits
    assert found.peak - embedding < 1.5 * in_16_bits  # beside the codes, a chunk of rows is in float32


@pytest.mark.simulator
@pytest.mark.parametrize("build", [tied, full(models.gemma4)])
def test_a_tied_head_that_is_stored_again_must_be_the_same(loads, build, tmp_path):
    weights = quantised.tensors(build())
    (embedding,) = (each for name, each in weights.items() if name.endswith("embed_tokens.weight"))
    assert loads(quantised.save(build(), tmp_path / "same", weights | {HEAD: embedding}), quantization="fp8").formats
    with pytest.raises(EngineError, match="fill the same parameter, with different values"):
        loads(quantised.save(build(), tmp_path / "other", weights | {HEAD: 2 * embedding}), quantization="fp8")


def _bytes_of_a_token(model, flags):
    integration.activate()
    from sglang_xpu.integration.preview import traffic

    return traffic.of(model, dtype="float16", **flags).dense


@pytest.mark.full
@pytest.mark.simulator
@pytest.mark.parametrize("build", [models.llama, granite, models.gemma2])
def test_a_token_reads_the_head_once_in_8_bits(build):
    """Each row has a float32 scale. These models' projections take fp8, and their vocabulary is 256 by 64."""
    projections = [each for name, each in quantised.tensors(build()).items() if name.endswith("_proj.weight")]
    rows = [each.shape for each in projections] + [(256, 64)]
    found = in_child(_bytes_of_a_token, build(), {"quantization": "fp8"})
    assert found == sum(outputs * (inputs + 4) for outputs, inputs in rows)


def assert_right(engine, twin, names=(None, None), **options):
    result = engine.compare(list(names), PROMPTS, model=twin, **options)
    assert result.error < TOLERANCE, result
    assert "dequantised" not in engine.log
    return result


def _saved_by_peft(model, folder, change=0.0):
    """peft saves a copy of each of the two modules that it adapts."""
    import peft

    torch.manual_seed(0)
    network = peft.get_peft_model(reference.load_network(model), peft.LoraConfig(r=4, target_modules=VOCABULARY))
    head = network.get_output_embeddings().weight
    for weight in network.parameters():
        if weight.requires_grad or weight is head:
            weight.data += (change if weight is head else 0.05) * torch.randn_like(weight)
    network.save_pretrained(folder)
    assert any(name.endswith("lm_head.base_layer.weight") for name in quantised.tensors(folder))
    return str(folder)


@pytest.mark.parametrize(
    ("build", "options"),
    [(tied, {"graphs": True}), full(untied, {"graphs": True}), two_gpus(untied, {"tp_size": 2})],
)
def test_adapters_with_peft_s_copies_load_onto_a_rounded_head(build, options, tmp_path):
    """The reference must not load those copies, which would undo its rounding."""
    model, twin, options = prepared(build(), "int4", **options)
    saved, trained = _saved_by_peft(model, tmp_path / "saved"), _saved_by_peft(model, tmp_path / "trained", 1e-4)
    factors = {"saved": _saved_by_peft(twin, tmp_path / "twin")}
    pool = {"enable_lora": True, "max_lora_rank": 8, "lora_target_modules": VOCABULARY}
    with serve(model, env=QUICK, **pool, **options) as engine:
        assert engine.load_lora_adapter("saved", saved).success
        assert "that weight was trained" in engine.load_lora_adapter("trained", trained).error_message
        with engine.recording() as ran:
            assert assert_right(engine, twin, ["saved", None], adapters=factors).effect > 10 * TOLERANCE
        assert "quant.int8" in ran.ops and ("embedding" in ran.ops) == (build is tied)
        assert bool(ran.replays) == options.get("graphs", False)


@pytest.mark.parametrize(
    ("build", "scheme", "options"),
    [
        two_gpus(tied, "w4a16-asymmetric", {"tp_size": 2}),
        full(untied, "w4a16-act-order", {"graphs": True}),
        full(models.phi2, "fp8", {}),  # a bias
        full(models.gemma2, "fp8", {}),  # a soft cap
        full(models.cohere2, "fp8", {}),  # a scale
        full(granite, "fp8", {}),  # tied by assigning the weight
        full(models.gemma4, "w8a8", {}),  # a second embedding, for each layer
    ],
)
def test_logits_and_prompt_logprobs(build, scheme, options):
    folder, twin, options = prepared(build(), scheme, **options)
    with serve(folder, env=TORCH, **options) as engine:
        assert_right(engine, twin)


@pytest.mark.full
def test_an_update_of_the_weights_reaches_the_graphs(tmp_path):
    model, twin, options = prepared(tied(), "fp8")
    weights = quantised.tensors(model)
    updated = quantised.save(model, tmp_path / "updated", weights | {EMBEDDING: weights[EMBEDDING].flip(1)})
    with serve(model, env=QUICK, graphs=True, **options) as engine:
        assert_right(engine, twin)
        assert engine.update_weights_from_disk(updated)[0]
        assert_right(engine, quantised.rounded(updated, "fp8", dtype="float32"))


def _used_directly(scheduler):
    """Uses the weight as SGLang's drafts and other models do, and returns the results on the CPU."""
    weight = scheduler.tp_worker.model_runner.model.lm_head.weight
    results = [use(weight).cpu() for use in _uses(weight.device)]
    for refused in weight.data_ptr, lambda: weight.mul_(2), lambda: weight[:3].fill_(0):
        with pytest.raises(RuntimeError, match="embed_tokens"):
            refused()
    weight[7].copy_(weight[9].dequantised())
    return results, weight[7].cpu()


def _uses(device):
    x, ids = torch.linspace(-1, 1, 256, device=device).view(2, 128), torch.tensor([[5, 0], [7, 5]], device=device)
    return [
        lambda weight: x @ weight[:300].T,
        lambda weight: torch.mm(x, weight[10:30].t(), out=x.new_empty(2, 20)),
        lambda weight: torch.nn.functional.embedding(ids, weight[10:]),
        lambda weight: weight.data[ids],
        lambda weight: weight[:300].norm(dim=1),
        lambda weight: x[:, :20] @ weight[:20],
    ]


def test_code_that_reads_the_weight_itself_gets_its_values():
    model, twin, options = prepared(tied(), "fp8")
    with serve(model, env=TORCH, **options) as engine:
        ((results, copied),) = engine.in_workers(_used_directly)
        assert "calls norm on model.embed_tokens, which is dequantised" in engine.log
    values = quantised.tensors(twin)[EMBEDDING]
    torch.testing.assert_close([*results, copied], [*(use(values) for use in _uses("cpu")), values[9]])


def _logits_of_one_row(scheduler):
    model = scheduler.tp_worker.model_runner.model
    weight = model.lm_head.weight
    x = torch.linspace(-1, 1, weight.shape[1]).to(weight.device, weight.dtype)[None]
    return x.cpu(), model.logits_processor._compute_lm_head(x, model.lm_head).cpu()


@pytest.mark.full
def test_a_head_in_float32_does_not_round_its_logits():
    model = untied()
    head = quantised.tensors(quantised.rounded(model, "fp8", dtype="float16"))[HEAD]
    with serve(model, env=QUICK, quantization="fp8", dtype="float16", enable_fp32_lm_head=True) as engine:
        ((x, logits),) = engine.in_workers(_logits_of_one_row)
        assert "dequantised" not in engine.log
    torch.testing.assert_close(logits[:, : len(head)], x.float() @ head.T)


def _draft_s_weights(scheduler):
    """Returns the codec and the rows of each quantised head and embedding that the draft does not share."""
    target, draft = scheduler.tp_worker.model_runner.model, scheduler.draft_worker.draft_worker.draft_runner.model
    own = [each for each in {*draft.parameters()} - {*target.parameters()} if len(each) >= 64 and each.ndim == 2]
    vocabulary = [each for each in own if each is draft.lm_head.weight or each is draft.model.embed_tokens.weight]
    return [(str(each.segment.codec), len(each)) for each in vocabulary]


@pytest.mark.parametrize(
    ("build", "scheme", "draft", "own"),
    [
        (untied, "w4a16", drafts.eagle, []),
        full(tied, "fp8", drafts.eagle, []),
        full(models.llama, "fp8", drafts.eagle3, [("int8", 64)]),
        full(tied, "fp8", drafts.standalone, [("int8", 320)]),
        full(models.qwen3, "fp8", drafts.dflash, None),
        full(gemma4, "w8a8", drafts.gemma4_assistant, None),
    ],
)
def test_a_draft_shares_them(build, scheme, draft, own):
    folder, twin, options = prepared(build(), scheme, **draft(build()))
    with serve(folder, env=TORCH, **options) as engine:
        assert assert_right(engine, twin, new_tokens=6, score_prompt=False).outputs[0]["meta_info"]["spec_verify_ct"]
        assert own is None or engine.in_workers(_draft_s_weights) == [own]


def _load_through_the_cpu():
    """The simulator cannot unpickle a tensor straight onto its device."""
    load = torch.load
    torch.load = lambda path, map_location=None, **options: load(path, **options)


def _mask_token_s_embedding(scheduler):
    return scheduler.tp_worker.model_runner.model.get_input_embeddings().weight[3].cpu()


@pytest.mark.full
def test_a_dflash_draft_s_own_mask_embedding_is_written_exactly(tmp_path):
    model, flags = models.qwen3(), drafts.dflash(models.qwen3())
    draft = shutil.copytree(flags["speculative_draft_model_path"], tmp_path / "draft")
    mask = torch.randn(transformers.AutoConfig.from_pretrained(model).hidden_size)
    torch.save({"embedding": mask, "mask_token_id": 3}, draft / "mask_embedding.pt")
    folder, _, options = prepared(model, "w8a8", **flags | {"speculative_draft_model_path": str(draft)})
    with serve(folder, env=TORCH, setup=_load_through_the_cpu, **options) as engine:
        (written,) = engine.in_workers(_mask_token_s_embedding)
    assert torch.equal(written, mask.to(written.dtype))


@pytest.mark.full
def test_an_mtp_layer_drafts_tokens_that_are_accepted_in_graphs():
    folder, twin, options = prepared(models.qwen3_5_with_draft(), "fp8", speculative_algorithm="NEXTN", **drafts.CHAIN)
    with serve(folder, env=QUICK, graphs=True, **options) as engine:
        outputs = assert_right(engine, twin, new_tokens=12, score_prompt=False).outputs
        assert engine.in_workers(_draft_s_weights) == [[]]
    assert min(output["meta_info"]["spec_verify_ct"] for output in outputs) < 11


def _draft_s_head(scheduler):
    head = scheduler.draft_worker.draft_worker.draft_runner.model.lm_head.weight
    return str(head.segment.codec), head.cpu()


@pytest.mark.full
def test_a_token_map_takes_its_rows_of_the_head_as_they_are(tmp_path):
    tokens = torch.randperm(300, generator=torch.Generator().manual_seed(0))[:70]
    torch.save(tokens.tolist(), tmp_path / "map.pt")
    flags = drafts.eagle(untied()) | {"speculative_token_map": str(tmp_path / "map.pt"), "dtype": "float32"}
    folder, twin, options = prepared(untied(), "w4a16-act-order", **flags)
    with serve(folder, env=TORCH, **options) as engine:
        assert_right(engine, twin, new_tokens=6, score_prompt=False)
        ((codec, rows),) = engine.in_workers(_draft_s_head)
    assert codec == "int4/64+zeros+order"
    torch.testing.assert_close(rows, quantised.tensors(twin)[HEAD][tokens])
