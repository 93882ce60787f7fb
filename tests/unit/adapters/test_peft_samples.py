"""What the pool is given, against the change that peft makes to each weight."""

import dataclasses
import json
import re
from pathlib import Path

import peft
import pytest
import torch
import transformers

from sglang_xpu.adapters import Refusal, convert, fields, read_folder
from tests.unit.adapters.samples import CONFIG, DAMAGED_FILES, POOL_RANK, REFUSED, SERVED, WEIGHTS, Sample

PARTS = {"qkv_proj": ["q_proj", "k_proj", "v_proj"], "gate_up_proj": ["gate_proj", "up_proj"]}


def load(folder, layout):
    saved = read_folder(Path(folder))
    return convert(saved.config, saved.tensors, layout, POOL_RANK)


def our_change(packed, target):
    if target not in packed.factors:
        return torch.zeros(sum(target.widths), target.inputs)
    a, b = packed.factors[target]
    slices = zip(a.split(packed.rank), b.split(target.widths), strict=True)
    return packed.scale * torch.cat([b @ a for a, b in slices])


def assert_same_as_peft(packed, layout, base, folder):
    before, after = (transformers.AutoModelForCausalLM.from_pretrained(base) for _ in range(2))
    after = peft.PeftModel.from_pretrained(after, folder, torch_device="cpu").merge_and_unload()
    for target in layout.targets:
        names = [target.module.replace(target.kind, part) for part in PARTS.get(target.kind, [target.kind])]
        change = torch.cat([after.get_submodule(name).weight - before.get_submodule(name).weight for name in names])
        expected = change.T if target.kind == "embed_tokens" else change
        torch.testing.assert_close(our_change(packed, target), expected, rtol=0, atol=1e-6)
    assert max(our_change(packed, target).abs().max() for target in layout.targets) > 1e-2


@pytest.mark.parametrize("name", SERVED)
def test_served(name, base, layout, tmp_path):
    folder = SERVED[name].write(base, tmp_path / name)
    before = {path: path.read_bytes() for path in Path(folder).iterdir()}
    assert_same_as_peft(load(folder, layout), layout, base, folder)
    assert {path: path.read_bytes() for path in Path(folder).iterdir()} == before


@pytest.mark.parametrize("name", REFUSED | DAMAGED_FILES)
def test_refused(name, base, layout, tmp_path):
    sample = (REFUSED | DAMAGED_FILES)[name]
    with pytest.raises(Refusal, match=re.escape(sample.cause)):
        load(sample.write(base, tmp_path / name), layout)


@pytest.mark.filterwarnings("ignore:PiSSA changes")
def test_pissa_is_served_after_the_conversion_that_the_refusal_names(base, layout, tmp_path):
    config = peft.LoraConfig(r=4, target_modules=["v_proj"], init_lora_weights="pissa")
    model = peft.get_peft_model(transformers.AutoModelForCausalLM.from_pretrained(base), config)
    config.init_lora_weights = True
    model.save_pretrained(tmp_path / "initial")
    config.init_lora_weights = "pissa"
    for name, weight in model.named_parameters():
        weight.data += 0.05 * torch.randn_like(weight) * ("lora_" in name)
    model.save_pretrained(tmp_path / "plain", path_initial_model_for_weight_conversion=str(tmp_path / "initial"))
    assert_same_as_peft(load(tmp_path / "plain", layout), layout, base, tmp_path / "plain")


def test_a_live_model_is_served_from_its_own_objects(base, layout, tmp_path):
    folder = SERVED["rank-pattern"].write(base, tmp_path)
    model = peft.PeftModel.from_pretrained(transformers.AutoModelForCausalLM.from_pretrained(base), folder)
    tensors = {key: weight for key, weight in model.named_parameters() if "lora_" in key}
    assert_same_as_peft(convert(model.peft_config["default"].to_dict(), tensors, layout), layout, base, folder)


def test_a_loaded_adapter_outlives_its_file(base, layout, tmp_path):
    packed = load(Sample().write(base, tmp_path), layout)
    before = [our_change(packed, target) for target in layout.targets]
    with open(tmp_path / WEIGHTS, "r+b") as file:  # in place, as a mapping of the file would notice
        file.write(bytes((tmp_path / WEIGHTS).stat().st_size))
    torch.testing.assert_close([our_change(packed, target) for target in layout.targets], before, rtol=0, atol=0)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_configuration_saved_on_windows(encoding, base, layout, tmp_path):
    folder = SERVED["rslora"].write(base, tmp_path)
    (tmp_path / CONFIG).write_text((tmp_path / CONFIG).read_text(), encoding=encoding, newline="\r\n")
    assert load(folder, layout).scale == pytest.approx(16 / 8**0.5)


def test_every_field_of_peft_has_one_verdict():
    verdicts = [*fields.HONOURED, *fields.INERT, *fields.REFUSED]
    assert [field.name for field in dataclasses.fields(peft.LoraConfig) if verdicts.count(field.name) != 1] == []


@pytest.mark.parametrize("field", fields.REFUSED)
def test_a_refused_field_is_named(field, layout):
    config = json.loads(json.dumps(peft.LoraConfig().to_dict())) | {field: {"any": "setting"}}
    with pytest.raises(Refusal, match=f"^{field} is set"):
        convert(config, {}, layout)
