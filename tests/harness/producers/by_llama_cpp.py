"""Runs llama.cpp's converter on each model: python by_llama_cpp.py SOURCE_TREE '[[arguments], ...]'."""

import json
import sys

sys.path[:0] = [sys.argv[1], f"{sys.argv[1]}/gguf-py"]

import conversion  # noqa: E402
import convert_hf_to_gguf  # noqa: E402
from conversion.base import TextModel  # noqa: E402


def with_byte_vocabulary(*args, **kwargs):
    """The converter knows only published vocabularies, and every tiny model has the same small one."""
    model_class = conversion.get_model_class(*args, **kwargs)
    if not issubclass(model_class, TextModel):  # a vision tower
        return model_class
    model_class.set_vocab = TextModel._set_vocab_gpt2
    model_class.get_vocab_base_pre = lambda self, tokenizer: "qwen2"
    if unmerged:  # our own option, which gives Qwen3.5 the separate tensors that older converters wrote
        return type(
            model_class.__name__, (model_class,), {"_SHARED_INPUT_MERGES": (), "model_arch": model_class.model_arch}
        )
    return model_class


convert_hf_to_gguf.get_model_class = with_byte_vocabulary
for arguments in json.loads(sys.argv[2]):
    unmerged = "--unmerged" in arguments
    sys.argv[1:] = [each for each in arguments if each != "--unmerged"]
    convert_hf_to_gguf.main()
