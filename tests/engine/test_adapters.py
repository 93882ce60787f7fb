"""Adapters that peft wrote, through the real engine: each is served as peft computes it, or refused at load."""

import asyncio
import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from tests.harness import TOLERANCE, EngineError, models, reference, serve
from tests.unit.adapters.samples import (
    CONFIG,
    DAMAGED_FILES,
    POOL_RANK,
    REFUSED,
    SERVED,
    WEIGHTS,
    Sample,
    edit_tensor,
    last_value,
)

POOL = {"max_lora_rank": POOL_RANK, "lora_target_modules": ["all"], "max_device_loras": 8}
OTHER_BACKENDS = [pytest.param(name, marks=pytest.mark.full) for name in ("triton", "csgmv", "torch_native")]


@pytest.fixture(scope="module")
def write(tmp_path_factory):
    root, samples = tmp_path_factory.mktemp("adapters"), SERVED | REFUSED | DAMAGED_FILES
    return lambda name: str(root / name) if (root / name).exists() else samples[name].write(models.llama(), root / name)


@pytest.fixture(scope="module", params=["xpu", *OTHER_BACKENDS])
def engine(request, write):
    with serve(models.llama(), adapters={"resident": write("rslora")}, lora_backend=request.param, **POOL) as engine:
        yield engine


def from_tensors(engine, name, folder):
    tensors = {key: tensor.clone() for key, tensor in load_file(Path(folder, WEIGHTS)).items()}
    return engine.load_lora_adapter_from_tensors(name, tensors, json.loads(Path(folder, CONFIG).read_text()))


def assert_served(engine, names, folders=None):
    prompts = [reference.prompt(4, seed) for seed in range(len(names))]
    result = engine.compare(names, prompts, new_tokens=2, adapters=folders)
    assert {name: error for name, error in zip(names, result.errors, strict=True) if not error < TOLERANCE} == {}
    assert result.effect > TOLERANCE


def test_every_plain_update_is_served(engine, write):
    """There are more of them than slots, so most take over a slot from one with other modules and ranks."""
    folders = {name: write(name) for name in SERVED}
    for name, folder in folders.items():
        loaded = engine.load_lora_adapter(name, folder)
        assert loaded.success, loaded.error_message
    assert_served(engine, [*folders, None], folders)


def test_tensors_are_served_like_files(engine, write):
    folders = {f"tensors-{name}": write(name) for name in ("rslora-patterns", "only-v_proj", "vocabulary-regex")}
    for name, folder in folders.items():
        loaded = from_tensors(engine, name, folder)
        assert loaded.success, loaded.error_message
    assert_served(engine, list(folders), folders)


def test_the_rest_is_refused_and_the_server_goes_on(engine, write, tmp_path):
    refusals = [
        *[(sample.cause, engine.load_lora_adapter("bad", write(name))) for name, sample in DAMAGED_FILES.items()],
        *[(sample.cause, engine.load_lora_adapter("bad", write(name))) for name, sample in REFUSED.items()],
        *[(sample.cause, from_tensors(engine, "bad", write(name))) for name, sample in REFUSED.items()],
        ("is not a folder", engine.load_lora_adapter("bad", str(tmp_path / "absent"))),
    ]
    for cause, result in refusals:
        assert not result.success and "'bad' is refused" in result.error_message and cause in result.error_message
        assert "resident" in result.loaded_adapters and "bad" not in result.loaded_adapters
    assert engine.load_lora_adapter("bad", write("plain")).success
    assert_served(engine, ["resident", "bad", None], {"bad": write("plain")})


@pytest.mark.full
def test_the_pool_is_inferred_from_the_factors_on_a_tied_model(tmp_path):
    model = models.qwen2(tie_word_embeddings=True)
    samples = {
        "regex": Sample({"target_modules": r".*\.v_proj", "r": 2, "rank_pattern": {"1.self_attn.v_proj": 12}}),
        "embedding": SERVED["embedding"],
        "head": SERVED["lm-head"],
        "both": Sample({"target_modules": ["embed_tokens", "lm_head"], "ensure_weight_tying": True}),
    }
    folders = {name: sample.write(model, tmp_path / name) for name, sample in samples.items()}
    with serve(model, adapters=folders) as engine:
        refused = engine.load_lora_adapter("mlp", SERVED["only-up_proj"].write(model, tmp_path / "mlp"))
        assert "adapts gate_up_proj, and the pool holds only embed_tokens, lm_head, qkv_proj" in refused.error_message
        assert_served(engine, [*folders, None])


@pytest.mark.full
def test_an_adapter_by_its_name_on_the_hub(tmp_path):
    def go_offline():
        import huggingface_hub

        huggingface_hub.constants.HF_HUB_OFFLINE = True

    cached, commit = tmp_path / "models--someone--poet", "0" * 40
    folder = SERVED["bin"].write(models.llama(), cached / "snapshots" / commit)
    (cached / "refs").mkdir()
    (cached / "refs" / "main").write_text(commit)
    with serve(
        models.llama(), adapters={"poet": "someone/poet"}, download_dir=str(tmp_path), setup=go_offline
    ) as engine:
        assert_served(engine, ["poet"], {"poet": folder})


def _held(scheduler):
    return sorted(ref.lora_name for ref in scheduler.tp_worker.model_runner.lora_manager.lora_refs.values())


def _load_while_decoding(engine, folder):
    async def both():
        options = {"max_new_tokens": 12, "ignore_eos": True}
        busy = [engine.async_generate(input_ids=reference.prompt(4, seed), sampling_params=options) for seed in (0, 1)]
        return await asyncio.gather(*busy, later())

    async def later():
        await asyncio.sleep(0.2)
        return await engine.async_load_lora_adapter("new", folder)

    return engine.loop.run_until_complete(both())[-1]


@pytest.mark.full
@pytest.mark.simulator
@pytest.mark.parametrize("parallel", ["pp_size", "tp_size"])
def test_each_rank_takes_its_part_and_a_load_that_one_refuses_fails_on_all(parallel, write, tmp_path):
    """A stage reads only its own layers' factors, and a TP rank only its own rows of the saved embedding."""
    folders = {name: write(name) for name in ("rank-pattern", "vocabulary-regex", "one-layer")}
    broken = {"differs": write("trained-embedding"), "is not a folder": str(tmp_path / "absent")}
    for layer in 0, 1:
        damage = edit_tensor(f"{layer}.mlp.up_proj.lora_B.weight", last_value(torch.nan))
        broken[f"{layer}.mlp.up_proj has NaN"] = Sample(damage=damage).write(models.llama(), tmp_path / str(layer))
    with serve(
        models.llama(), adapters=folders, env={"SGLANG_XPU_PROVIDER": "torch"}, **POOL, **{parallel: 2}
    ) as engine:
        for cause, folder in broken.items():
            for refused in engine.load_lora_adapter("new", folder), engine.call(_load_while_decoding, folder):
                assert not refused.success and cause in refused.error_message
                assert sorted(refused.loaded_adapters) == sorted(folders)
            assert engine.in_workers(_held) == [sorted(folders)] * 2
        assert engine.call(_load_while_decoding, write("plain")).success
        assert not engine.load_lora_adapter("new", write("rslora")).success
        assert_served(engine, [*folders, "new", None], {"new": write("plain")})


@pytest.mark.parametrize(
    ("name", "options", "cause"),
    [
        ("one-rank-too-high", POOL, "--max-lora-rank 17"),
        pytest.param("wider-model", {}, "another base model", marks=pytest.mark.full),
        pytest.param("truncated-weights", {}, "truncated", marks=pytest.mark.full),
        pytest.param(
            "regex",
            {"lora_target_modules": ["q_proj"]},
            "gate_up_proj, and the pool holds only qkv_proj",
            marks=pytest.mark.full,
        ),
    ],
)
def test_a_refusal_stops_the_launch(name, options, cause, write):
    with pytest.raises(EngineError, match=cause), serve(models.llama(), adapters={"bad": write(name)}, **options):
        pass
