import pytest

from sglang_xpu import settings


@pytest.mark.parametrize(
    ("typed", "meant"),
    [("1", True), ("TRUE", True), (" yes ", True), ('"1"', True), ("1\r", True), ("0", False), ("", False)],
)
def test_a_switch_as_people_type_it(typed, meant, monkeypatch):
    monkeypatch.setenv("SGLANG_XPU_DISABLE", typed)
    assert settings.disabled() is meant


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("torch", {"": "torch"}),
        ("lora=torch,gdn=sglang", {"lora": "torch", "gdn": "sglang"}),
        (" LoRA = Torch , triton,", {"lora": "torch", "": "triton"}),
    ],
)
def test_providers_as_people_type_them(typed, meant, monkeypatch):
    monkeypatch.setenv("SGLANG_XPU_PROVIDER", typed)
    assert settings.providers() == meant


@pytest.mark.parametrize(
    ("name", "typed", "read"),
    [
        ("SGLANG_XPU_DISABLE", "2", settings.disabled),
        ("SGLANG_XPU_STRICT", "maybe", settings.strict),
        ("SGLANG_XPU_DEVICE", "gpu", settings.device_kind),
        ("SGLANG_XPU_PROVIDER", "lora=torch,lora=triton", settings.providers),
    ],
)
def test_what_cannot_be_read_is_refused_by_name(name, typed, read, monkeypatch):
    monkeypatch.setenv(name, typed)
    with pytest.raises(ValueError, match=name):
        read()
