import pluggy
import pytest

from sglang_xpu import device, ops, providers

ROPE = ops.declared()["rope"]


@pytest.fixture(autouse=True)
def fresh(monkeypatch):
    monkeypatch.setattr(providers, "_rejected", {})
    monkeypatch.setattr(providers, "_preferred", {})
    with device.assume(device.FAMILIES["bmg"]):
        providers._manager.cache_clear()
        yield
        providers._manager.cache_clear()


def install(folder, monkeypatch, name, source):
    (info := folder / f"{name}-1.dist-info").mkdir()
    (info / "METADATA").write_text(f"Name: {name}\nVersion: 1\n")
    (info / "entry_points.txt").write_text(f"[sglang_xpu]\n{name} = {name}\n")
    (folder / f"{name}.py").write_text("from sglang_xpu.providers import Offer, hookimpl\n@hookimpl\n" + source)
    monkeypatch.syspath_prepend(folder)


def test_triton_serves_by_default():
    assert providers.serve("rope") is ROPE.triton


def test_an_op_s_own_choice_beats_its_family_s_and_everyone_s(monkeypatch):
    monkeypatch.setenv("SGLANG_XPU_PROVIDER", "torch,lora=triton,lora.embedding=torch")
    chosen = [providers.choice(name).provider for name in ("rope", "lora.linear", "lora.embedding")]
    assert chosen == ["torch", "triton", "torch"]


def test_a_rejected_kernel_gives_way_even_when_chosen_by_hand(monkeypatch, caplog):
    monkeypatch.setenv("SGLANG_XPU_PROVIDER", "rope=triton")
    assert providers.serve("rope") is ROPE.triton
    providers.reject("rope", "triton", "it gave NaN")
    assert providers.serve("rope") is ROPE.torch
    assert "it gave NaN" in providers.choice("rope").why
    assert "triton cannot serve rope (it gave NaN)" in caplog.text


@pytest.mark.parametrize(("typed", "culprit"), [("ropes=torch", "op 'ropes'"), ("rope=pytorch", "provider 'pytorch'")])
def test_an_unknown_name_is_refused(typed, culprit, monkeypatch):
    monkeypatch.setenv("SGLANG_XPU_PROVIDER", typed)
    with pytest.raises(ValueError, match=culprit):
        providers.check_settings()


def test_another_package_adds_a_provider(tmp_path, monkeypatch):
    source = "def sglang_xpu_offer(op, device): return Offer('mine', print) if op.name == 'rope' else None"
    install(tmp_path, monkeypatch, "mine", source)
    assert providers.serve("rope") is print
    assert providers.choice("activation").provider == "triton"


def test_a_provider_with_the_wrong_signature_fails_at_once(tmp_path, monkeypatch):
    install(tmp_path, monkeypatch, "crooked", "def sglang_xpu_offer(operation): pass")
    with pytest.raises(pluggy.PluginValidationError, match="operation"):
        providers.check_settings()
