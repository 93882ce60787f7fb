"""Each way of naming a GGUF model leads to its files, or to a refusal that says what to name instead."""

import json
from pathlib import Path

import pytest
from huggingface_hub import constants, hf_api, hf_hub_download

from sglang_xpu.weights.gguf import naming
from sglang_xpu.weights.gguf.naming import ollama
from sglang_xpu.weights.refusal import Refusal
from tests.harness import gguf_stores
from tests.harness.gguf_stores import ollama_blob, ollama_manifest, ollama_model

SPLIT = [f"BF16/Tiny-8B-BF16-0000{part}-of-00003.gguf" for part in (1, 2, 3)]
# A repository as Unsloth lays it out. Its config.json has no weights of its own.
PUBLISHED = [*SPLIT, *(f"Tiny-8B-{kind}.gguf" for kind in ("Q4_K_M", "UD-Q4_K_M", "Q4_K_S", "F16", "UD-IQ2_XXS"))]
PUBLISHED += ["mmproj-BF16.gguf", "mmproj-F16.gguf", "mmproj-F32.gguf", "mtp-Tiny-8B-Q4_K_M.gguf", "imatrix.gguf"]
PUBLISHED += ["config.json", "README.md"]
LIBRARY = "registry.ollama.ai/library"


def content(name):
    """Only the first four bytes matter to naming. The rest says which file this is."""
    return (b"" if name.endswith((".json", ".md", ".safetensors")) else b"GGUF") + name.encode()


def write(folder, *names):
    for name in names:
        Path(folder, name).parent.mkdir(parents=True, exist_ok=True)
        Path(folder, name).write_bytes(content(name))


def found(model, **options):
    """Returns the names under which the model's parts were written, followed by that of its mmproj."""
    source = naming.find(str(model), **options)
    paths = [*source.files, *filter(None, [source.mmproj])]
    assert all(path.is_absolute() for path in paths)
    return [path.read_bytes()[4:].decode() for path in paths]


def refusal(model):
    with pytest.raises(Refusal) as caught:
        naming.find(str(model))
    return str(caught.value)


@pytest.fixture(autouse=True)
def empty_machine(tmp_path, monkeypatch):
    """Puts the working folder, the home folder and every store under `tmp_path`, and turns the Hub off."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.setenv("OLLAMA_MODELS", str(tmp_path / "store"))
    monkeypatch.setattr(ollama, "SERVICE_STORE", str(tmp_path / "service"))
    monkeypatch.setattr(ollama, "SERVICE_UNITS", (str(tmp_path / "*.conf"),))
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)


@pytest.fixture
def fetched(monkeypatch):
    """Starts a Hub on loopback, and returns the list of the files that it has sent."""
    repos = {
        "maker/Tiny-8B-GGUF": PUBLISHED,
        "maker/single": ["tiny.Q8_0.gguf"],
        "maker/both": ["config.json", "model.safetensors", "model-q4_0.gguf"],
        "maker/incomplete": SPLIT[:2],
    }
    with gguf_stores.hub({repo: {name: content(name) for name in repos[repo]} for repo in repos}) as (url, names):
        template = url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(hf_api.api, "endpoint", url)
        monkeypatch.setattr(constants, "ENDPOINT", url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        yield names


@pytest.mark.parametrize("name", ["x.gguf", "X.GGUF", "x.bin", "sha256-0123", "a b/[é] 1.5:q4.gguf", "a/b/c.gguf"])
def test_a_file_with_any_name(name, tmp_path):
    write(".", name)
    write("home", name)
    assert found(name) == found(f"./{name}") == found(tmp_path / name) == found(f"~/{name}") == [name]


@pytest.mark.parametrize("name", ["x.gguf", "models/x.gguf", "models/a/x.gguf", "./a/b/x.gguf", "/no/such/x.gguf"])
def test_a_missing_file_is_refused_by_its_whole_path(name, tmp_path):
    write("models", "other.gguf")
    assert f"there is no file {tmp_path / name}." in refusal(name)


def test_other_models_are_left_to_sglang():
    write("both", "config.json", "model.safetensors", "model.gguf")
    write("pipeline", "model_index.json", "transformer/model.gguf")
    write("bare", "config.json")
    names = "both", "pipeline", "bare", "bare/config.json", "s3://bucket/model", "owner/repo", "gpt2", "/no/such"
    assert [naming.find(name) for name in names] == [None] * len(names)


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        (["x.gguf", "._x.gguf", "y.gguf.part", "README.md", "config.json"], ["x.gguf"]),
        (["model.bin"], ["model.bin"]),
        ([*SPLIT, "mmproj-F32.gguf"], [*SPLIT, "mmproj-F32.gguf"]),
        (["x-Q4_0-imatrix.gguf", "x.imatrix.gguf"], ["x-Q4_0-imatrix.gguf"]),
    ],
)
def test_a_folder_with_one_model(names, expected):
    write("models", *names)
    assert found("models") == found("models/") == expected


def test_a_folder_with_several_models_lists_them_and_takes_a_type(tmp_path):
    write("models", *PUBLISHED)
    listed = refusal("models").split("\n  ")[1:]
    assert listed == sorted(f"{tmp_path}/models/{name}" for name in PUBLISHED[:1] + PUBLISHED[3:8])
    assert found("models:q4_k_s") == ["Tiny-8B-Q4_K_S.gguf", "mmproj-F16.gguf"]
    write("towers", "mmproj-F16.gguf")
    assert "has no GGUF model, only mmproj-F16.gguf" in refusal("towers")


def test_any_part_names_a_split_model_and_a_missing_part_is_refused(tmp_path):
    write("models", *PUBLISHED)
    for part in SPLIT:
        assert found(f"models/{part}") == [*SPLIT, "mmproj-F16.gguf"]
    Path("models", SPLIT[0]).unlink()
    for name in f"models/{SPLIT[2]}", "models:BF16":
        assert f"{tmp_path}/models/{SPLIT[0]} is missing." in refusal(name)


def test_a_model_never_takes_another_s_vision_tower(caplog):
    write(".", "gemma-4b-Q4_0.gguf", "gemma-4b-tuned-Q4_0.gguf", "mmproj-gemma-4b-f16.gguf", "mmproj-F16.gguf")
    assert found("gemma-4b-Q4_0.gguf") == ["gemma-4b-Q4_0.gguf", "mmproj-gemma-4b-f16.gguf"]
    assert not caplog.text
    assert found("gemma-4b-tuned-Q4_0.gguf") == ["gemma-4b-tuned-Q4_0.gguf"]
    assert "cannot tell whether mmproj-F16.gguf or mmproj-gemma-4b-f16.gguf belongs" in caplog.text


@pytest.mark.parametrize(
    ("name", "files"),
    [
        ("maker/Tiny-8B-GGUF:Q4_K_M", ["Tiny-8B-Q4_K_M.gguf"]),
        ("hf.co/maker/Tiny-8B-GGUF:ud-q4_k_m", ["Tiny-8B-UD-Q4_K_M.gguf"]),
        ("maker/Tiny-8B-GGUF:IQ2_XXS", ["Tiny-8B-UD-IQ2_XXS.gguf"]),
        ("maker/Tiny-8B-GGUF:F16", ["Tiny-8B-F16.gguf"]),
        ("maker/Tiny-8B-GGUF:BF16", SPLIT),
        (f"maker/Tiny-8B-GGUF/{SPLIT[1]}", SPLIT),
        (f"https://huggingface.co/maker/Tiny-8B-GGUF/resolve/main/{SPLIT[0]}?download=true", SPLIT),
    ],
)
def test_the_hub_sends_only_the_model_s_files_which_then_serve_offline(name, files, fetched, monkeypatch):
    assert found(name) == found(name) == fetched == [*files, "mmproj-F16.gguf"]
    online = naming.find(name)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert naming.find(name) == online
    assert found(online.files[-1]) == fetched  # the link in the cache, named as a path
    assert "Only the files in the cache were seen" in refusal("maker/Tiny-8B-GGUF:Q4_K_S")


def test_the_cache_serves_when_the_hub_does_not_answer(fetched, monkeypatch):
    assert found("maker/single", download_dir="downloads") == ["tiny.Q8_0.gguf"]
    with gguf_stores.hub({}) as (stopped, _):
        monkeypatch.setattr(hf_api.api, "endpoint", stopped)
    assert found("maker/single", download_dir="downloads") == ["tiny.Q8_0.gguf"]
    assert "The Hub did not list maker/single" in refusal("maker/single:Q8_0")


def test_nothing_is_downloaded_for_a_name_that_is_refused_or_is_an_ordinary_model_s(fetched):
    assert "has 6 models. Name one of these:\n  maker/Tiny-8B-GGUF/BF16/" in refusal("maker/Tiny-8B-GGUF")
    assert "has no model of the type Q4_K." in refusal("maker/Tiny-8B-GGUF:Q4_K")
    assert "has 2 models that match UD." in refusal("maker/Tiny-8B-GGUF:UD")
    assert f"maker/incomplete/{SPLIT[2]} is missing" in refusal("maker/incomplete:BF16")
    assert "maker/single/other.gguf is missing" in refusal("maker/single/other.gguf")
    assert "404" in refusal("maker/absent:Q4_0")
    assert naming.find("maker/both") is None and not fetched
    assert found("maker/both:Q4_0") == ["model-q4_0.gguf"]


@pytest.mark.parametrize(
    ("place", "names"),
    [
        (f"{LIBRARY}/tiny/latest", ["tiny", "tiny:latest", "library/tiny", f"{LIBRARY}/tiny", "Tiny:LATEST"]),
        (f"{LIBRARY}/tiny3.5/8b-q4_K_M", ["tiny3.5:8b-q4_K_M", "https://ollama.com/library/tiny3.5:8b-q4_k_m"]),
        ("registry.ollama.ai/maker/tiny/latest", ["maker/tiny", "maker/tiny:latest"]),
        ("hf.co/maker/Tiny-GGUF/Q4_K_M", ["hf.co/maker/Tiny-GGUF:Q4_K_M"]),
        ("registry.example:5000/team/tiny/latest", ["registry.example:5000/team/tiny"]),
    ],
)
def test_ollama_s_names(place, names):
    ollama_model("store", f"{LIBRARY}/tiny/other", model=content("other"))
    ollama_model("store", place, model=content("model"), projector=content("tower"), license="MIT")
    assert [found(name) for name in names] == [["model", "tower"]] * len(names)


def test_ollama_s_stores_are_searched_in_order(tmp_path):
    Path("override.conf").write_text(f'[Service]\nEnvironment="A=1" "OLLAMA_MODELS={tmp_path}/big disk"\n')
    for store in "service", "big disk", "home/.ollama/models", "store":
        ollama_model(store, f"{LIBRARY}/tiny/latest", model=content(store))
        assert found("tiny") == [store]
    message = refusal("tiny:8b")
    assert f"{tmp_path}/big disk" in message and message.endswith("These models are there:\n  tiny:latest")


def test_ollama_s_newer_layout_comes_first_and_may_list_a_manifest_for_each_runner(tmp_path):
    ollama_model("store", f"{LIBRARY}/tiny/latest", model=content("older"))
    runners = [{"digest": f"sha256:{'0' * 64}", "runner": "mlx", "format": "safetensors"}]
    for runner in "ggml", "llamacpp":
        digest = ollama_blob("store", ollama_manifest("store", model=content(runner)))
        runners.append({"digest": digest, "runner": runner, "format": "gguf"})
    blob = tmp_path / "store/blobs" / ollama_blob("store", {"manifests": runners}).replace(":", "-")
    (link := Path("store/manifests-v2/ollama.com/library/tiny/latest")).parent.mkdir(parents=True)
    link.symlink_to(blob)
    assert found("tiny") == ["llamacpp"]
    blob.unlink()
    assert found("tiny") == ["older"]


def test_an_ordinary_model_in_the_hub_s_cache_keeps_its_name(fetched):
    ollama_model("store", "registry.ollama.ai/maker/both/latest", model=content("model"))
    hf_hub_download("maker/both", "config.json")
    assert naming.find("maker/both") is None and found("maker/both:latest") == ["model"]


def test_a_modelfile():
    parameters = {"temperature": 0.6, "top_k": 0, "repeat_penalty": 1.05, "presence_penalty": 1.5, "stop": ["User:"]}
    parameters |= {"num_predict": -1, "seed": 7, "num_ctx": 4096}
    messages = [{"role": "user", "content": "Hi"}]
    layers = {"params": parameters, "system": "Sé breve.\r\n", "messages": messages, "template": "{{ .Prompt }}"}
    ollama_model("store", f"{LIBRARY}/tiny/latest", model=content("model"), **layers)
    source = naming.find("tiny")
    assert source.sampling == {"temperature": 0.6, "top_k": -1, "repetition_penalty": 1.05, "do_sample": True}
    assert source.modelfile == {
        "system": "Sé breve.\r\n",
        "messages": messages,
        "request_defaults": {"stop": ["User:"], "seed": 7, "presence_penalty": 1.5},
        "unused_parameters": ["num_ctx"],
        "has_template": False,
    }


@pytest.mark.parametrize(
    ("layers", "words"),
    [
        ({"license": "MIT"}, "tiny:latest has no GGUF file"),
        ({"model": b"GGUF", "adapter": b"GGUF"}, "has an ADAPTER"),
        ({"model": b"GGUF", "params": "{"}, "is not JSON"),
        ({"model": b"GGUF", "params": {"top_k": "many"}}, "its parameter top_k is 'many'"),
        ({"model": b"GGUF", "messages": ["Hi"]}, "is damaged"),
    ],
)
def test_a_model_of_ollama_s_that_cannot_be_served(layers, words):
    ollama_model("store", f"{LIBRARY}/tiny/latest", **layers)
    assert words in refusal("tiny")


def test_a_damaged_store():
    manifest = ollama_model("store", f"{LIBRARY}/tiny/latest", model=content("model"))
    (blob := naming.find("tiny").files[0]).unlink()
    assert f"{blob} is missing from Ollama's store. Run `ollama pull tiny:latest`." in refusal("tiny")
    for text in "", "[]", "{}", json.dumps({"layers": [{"mediaType": "model", "digest": "../../x"}]}):
        manifest.write_text(text)
        assert f"{manifest} describes, is damaged" in refusal("tiny")
