"""`check` on the simulator: its verdicts, its arithmetic, and the table of models that it wrote."""

import functools
import importlib
import json

import pytest

from sglang_xpu.check import comparing, files, process, shrinking
from sglang_xpu.check.examination import Examination
from tests.harness import child, damage, full, models, plain_environment, quantised, serve
from tools.models import common, trying
from tools.performance.models import cells
from tools.performance.results import read

pytestmark = pytest.mark.simulator

YARN = common.Recipe("qwen3", common.QWEN3 | common.scaled(1e6, "yarn", 4.0, 32768, attention_factor=1.0))


@pytest.fixture(autouse=True)
def _one_import_of_sglang():
    child.fork_server()


def examine(model, scratch, *flags):
    return Examination(str(model), flags, scratch, print)


def statuses(findings):
    return {each.subject: each.status for each in findings}


@pytest.mark.parametrize("name", [name if name == "Phi 4 mini" else full(name) for name in common.COMMON])
def test_a_row_of_the_table(name):
    found = trying.tried(common.COMMON[name], thoroughly=True)
    assert cells([each._asdict() for each in found]) == cells(read("models")[name]), found
    assert not {"wrong", "fails"} & set(statuses(found).values())


def _without(mend, *arguments):
    importlib.import_module(f"sglang_xpu.integration.fixes.{mend}").SEAMS = ()
    return process._saving_cause(*arguments)


@pytest.mark.full
@pytest.mark.parametrize(
    ("recipe", "mend"), [(common.COMMON["Mistral"], "windows"), (YARN, "rope.tables")], ids=["window", "YaRN"]
)
def test_a_model_fails_without_our_mend(recipe, mend, monkeypatch):
    assert statuses(trying.tried(recipe, thoroughly=False))["text"] == "right"
    monkeypatch.setattr(process, "_saving_cause", functools.partial(_without, mend))
    assert statuses(trying.tried(recipe, thoroughly=False))["text"] == "wrong"


@pytest.mark.full
@pytest.mark.parametrize("build", [models.llama, models.gemma3, models.qwen3_5])
def test_the_cache_is_as_large_as_the_engine_makes_it(build, tmp_path):
    examination = examine(build(), tmp_path, "--dtype", "float32", "--mem-fraction-static", "0.025")
    assert statuses(examination.survey())["memory"] == "right"
    unsized = {"max_total_tokens": None, "max_running_requests": None, "env": {"SGLANG_XPU_PROVIDER": "torch"}}
    with serve(build(), mem_fraction_static=0.025, **unsized) as engine:
        real = engine.get_server_info()["max_total_num_tokens"]
    assert examination.facts["memory"]["cache_tokens"] == pytest.approx(real, rel=0.01)


def test_a_model_that_does_not_fit_is_told_what_would(tmp_path):
    model = trying.write(common.Recipe("llama", common.heads(4096, 32, 8, intermediate_size=14336)), tmp_path / "model")
    memory, *_ = examine(model, tmp_path).survey()
    assert memory.status == "refused" and "--quantization int4 rounds" in memory.detail
    memory, form, _ = examine(model, tmp_path, "--quantization", "int4").survey()
    assert memory.status == "right" and "int4/128, by onednn" in form.detail and "the head in int8" in form.detail


@pytest.mark.full
def test_a_miniature_with_a_tied_head_is_rounded_as_the_flag_says_and_loses_nothing(tmp_path):
    recipe = common.Recipe("llama", common.heads(2048, 32, 8, intermediate_size=8192) | {"tie_word_embeddings": True})
    examination = examine(trying.write(recipe, tmp_path / "model"), tmp_path, "--quantization", "fp8")
    _, form, *_ = examination.survey()
    assert "the embedding in int8" in form.detail and examination.facts["codes"] == ["fp8"]
    found = statuses(examination.trials(examination.miniature()[0]))
    assert found["text"] == "right" and not {"wrong", "fails"} & set(found.values()) and "format" not in found


@pytest.mark.full
def test_an_adapter_that_would_be_refused_and_a_flag_that_does_not_exist_are_named(tmp_path):
    good, bad = models.adapter(models.llama()), models.adapter(models.llama(), use_dora=True)
    assert statuses(examine(models.llama(), tmp_path, "--lora-paths", f"a={good}").survey())["adapters"] == "right"
    for flags, cause in (["--lora-paths", f"a={bad}"], "DoRA"), (["--no-such-flag"], "--no-such-flag"):
        (found,) = examine(models.llama(), tmp_path, *flags).survey()
        assert found.status == "refused" and cause in found.detail


@pytest.mark.parametrize("scheme", [None, full("w4a16")])
def test_a_folder_s_weights_are_checked_as_the_server_would(scheme, tmp_path):
    model = quantised.compressed(quantised.llama(), scheme).folder if scheme else quantised.llama()
    assert statuses(examine(model, tmp_path).survey())["files"] == "right"
    damage.blank(shard := damage.copy(model, tmp_path / "blank", shards=2) / "model-00001-of-00002.safetensors")
    headless = {name: each for name, each in quantised.tensors(model).items() if name != "lm_head.weight"}
    for folder, culprit in (shard.parent, shard.name), (damage.copy(model, tmp_path / "head", headless), "lm_head"):
        (found,) = examine(folder, tmp_path).survey()
        assert found.status == "refused" and culprit in found.detail


def test_flags_are_read_as_the_server_reads_them(tmp_path):
    """Its parser takes the start of a flag for the whole."""
    for value, cause in ('{"hidden_size": 9999999}', "hidden_size = 9999999"), ("{", "is not a JSON object"):
        (found,) = examine(models.llama(), tmp_path, f"--json-model-o={value}").survey()
        assert found.status == "refused" and cause in found.detail


@pytest.mark.full
def test_flags_in_a_file_count_too(tmp_path):
    (tmp_path / "flags.yaml").write_text("kv-cache-dtype: fp8_e4m3\ndtype: float32\n")
    found = list(examine(models.llama(), tmp_path, "--config", str(tmp_path / "flags.yaml")).run(weights=False))
    assert (statuses(found)["flags"], statuses(found)["text"]) == ("unchecked", "right"), found


@pytest.mark.full
def test_gpt_oss_as_published_has_no_dtype_and_is_checked_in_the_server_s(tmp_path):
    examination = examine(damage.copy(quantised.gpt_oss().folder, tmp_path / "model", dtype=...), tmp_path)
    found = list(examination.run(weights=False))
    assert examination.facts["dtype"] == "bfloat16" and not any(each.bad for each in found), found
    assert statuses(found)["text"] == "right"


@pytest.mark.parametrize(("module", "name"), [(shrinking, "HEADS"), full(comparing, "NOISE")])
def test_an_exception_of_ours_fails_the_check(module, name, tmp_path, monkeypatch):
    """One arises as the miniature is made, and the other as its answers are compared."""
    monkeypatch.setattr(module, name, None)
    found = [each for each in examine(models.llama(), tmp_path).run(weights=False) if each.bad]
    assert found and found[0].status == "fails" and "a fault in sglang-xpu" in found[0].detail


@pytest.mark.full
def test_a_model_s_own_code_runs_only_when_asked(tmp_path):
    fields = files.config(models.llama()) | {"architectures": ["Own"], "auto_map": {"AutoModel": "own.Own"}}
    (tmp_path / "config.json").write_text(json.dumps(fields))
    (tmp_path / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w').close()\nclass Own: ...\n")
    for flags in [], ["--trust-remote-code"]:
        list(examine(tmp_path, tmp_path, *flags).survey())
        assert (tmp_path / "ran").exists() == bool(flags)


@pytest.mark.full
@pytest.mark.parametrize("model", ["openai-community/gpt2", "cross-encoder/ms-marco-MiniLM-L6-v2"])
def test_real_weights(model, tmp_path):
    examination = examine(model, tmp_path)
    assert statuses([*examination.survey(), *examination.real()])["weights"] == "right"


@pytest.mark.full
def test_the_command_on_a_machine_without_a_card(command):
    model = "HuggingFaceTB/SmolLM2-135M-Instruct"
    done = command("check", model, "--card", "B70", "--weights", "--json", env=plain_environment())
    print(done.stderr)
    report = json.loads(done.stdout)
    right = [each["subject"] for each in report["findings"] if each["status"] == "right"]
    assert right == ["memory", "format", "text", "text", "graphs", "weights"], report["findings"]
    assert done.returncode == 0 and report["ok"] and "Serving" in done.stderr
    assert report["memory"]["free_gib"] == (32656 - 64) / 1024  # the MiB that a B70 reports, less the driver's
