"""The tables of docs/cards.md are for models of the right sizes, and are what `check` finds today."""

import pytest
import torch
import transformers

from tests.harness import child
from tools.cards import fitting, sizes
from tools.models import trying
from tools.performance.results import read

pytestmark = [pytest.mark.simulator, pytest.mark.full]

# As their makers give them, or as they are named. Qwen3.5's names leave out part of the embeddings or the tower.
BILLIONS = {"Llama 3.2 3B": 3.21, "Qwen3 4B": 4.02, "Llama 3.1 8B": 8.03, "Qwen3 8B": 8.19, "Gemma 3 12B": 12.19}
BILLIONS |= {"Qwen3 14B": 14.77, "gpt-oss 20B": 20.91, "Mistral Small 24B": 23.57, "Gemma 3 27B": 27.43}
BILLIONS |= {"Qwen3 30B-A3B": 30.53, "Qwen3 32B": 32.76, "Llama 3.3 70B": 70.55}
NAMED = {"Qwen3.5 9B": 9, "Qwen3.5 27B": 27, "Qwen3.5 35B-A3B": 35}


@pytest.mark.parametrize("name", sizes.MODELS)
def test_a_model_has_its_published_number_of_weights(name, tmp_path):
    config = transformers.AutoConfig.from_pretrained(trying.write(sizes.MODELS[name], tmp_path))
    with torch.device("meta"):
        billions = getattr(transformers, config.architectures[0])(config).num_parameters() / 1e9
    assert round(billions) == NAMED[name] if name in NAMED else billions == pytest.approx(BILLIONS[name], abs=0.01)


@pytest.mark.parametrize(
    ("name", "cards"), [("Qwen3 8B", 1), ("Qwen3.5 9B", 1), ("gpt-oss 20B", 2), ("Qwen3.5 27B", 2)]
)
def test_a_cell_of_the_table(name, cards):
    child.fork_server()
    assert fitting.best(sizes.MODELS[name], cards) == read("cards")[{1: "12 GB", 2: "2 x 12 GB"}[cards]][name]
