"""An answer about an image is right wherever a chunk, a cached prefix or a retraction ends, in each published class."""

import functools

import numpy
import PIL.Image
import pytest
import torch
import transformers

from tests.engine.test_qwen3_5 import POOL
from tests.harness import TOLERANCE, TORCH, EngineError, drafts, models, reference, serve
from tools.models.common import WITH_IMAGES

NEW = 8
GREEDY = {"temperature": 0, "max_new_tokens": NEW, "ignore_eos": True}


def picture(seed, side=224):
    cells = numpy.random.default_rng(seed).integers(256, size=(16, 16, 3), dtype=numpy.uint8)
    return PIL.Image.fromarray(cells).resize((side, side), PIL.Image.Resampling.BICUBIC)


class Question:
    """A prompt with images, as the engine and transformers each take it."""

    def __init__(self, model, text, images, **more):
        self.model, self.text, self.images = model, text, images
        processor = transformers.AutoProcessor.from_pretrained(model)
        self.inputs = dict(processor(text=[text], images=images, return_tensors="pt", **more))
        ids = self.inputs["input_ids"][0]
        self.first_image_token = int((ids == ids.mode().values).nonzero()[0])
        # A model with random weights could otherwise answer with a placeholder, which transformers refuses.
        self.banned = dict.fromkeys(map(str, processor.tokenizer.added_tokens_decoder), -100)

    def request(self, **more):
        sampling = GREEDY | {"logit_bias": self.banned}
        asked = {"prompt": self.text, "image_data": self.images, "sampling_params": sampling, "return_logprob": True}
        return asked | more

    def error(self, output):
        assert len(output["output_ids"]) == NEW
        return reference.error(reference.load_network(self.model), self.inputs, output, self.banned)


def retract_often(scheduler):
    """Every second step sends one of the running requests back to the queue, as a full cache would."""
    from sglang.srt.managers import scheduler as module

    module.TEST_RETRACT, module.TEST_RETRACT_INTERVAL = True, 2


def assert_right_everywhere(engine, question, limit=TOLERANCE):
    whole = engine.generate(**question.request())
    inside = question.first_image_token + 5  # asking for the logprobs from here ends the cached prefix here
    resumed = engine.generate(**question.request(logprob_start_len=inside))
    again = engine.generate(**question.request())
    assert max(map(question.error, (whole, resumed, again))) < limit
    return resumed["meta_info"]["cached_tokens"] == inside


def launch(model, **options):
    return serve(model, **{"dtype": "float32", "enable_multimodal": True, "skip_tokenizer_init": False} | options)


@pytest.mark.simulator
@pytest.mark.parametrize(
    "options",
    [
        pytest.param({"chunked_prefill_size": 24, "disable_hybrid_swa_memory": True}, id="long chunks"),
        pytest.param({"chunked_prefill_size": 8, "page_size": 4}, id="short ones", marks=pytest.mark.full),
    ],
)
def test_gemma_3_s_images_are_never_cut(options):
    """Its images are 16 tokens. The first lies across token 24, and the second across token 48."""
    model = models.gemma3_with_images()
    question = Question(model, "Have a look:<start_of_image><start_of_image>What?", [picture(0, 56), picture(1, 56)])
    with launch(model, **options) as engine:
        with pytest.raises(EngineError, match="image tokens that no image fills"):
            engine.generate(**question.request(prompt=question.text + "<image_soft_token>"))
        assert assert_right_everywhere(engine, question) or "page_size" in options


@pytest.mark.full
@pytest.mark.simulator
def test_the_tokens_of_a_frame_of_gemma_4_s_video_see_each_other(monkeypatch):
    model, text = models.published("Gemma 4", window=300), "See <|video|> What?"
    frames = numpy.stack([numpy.array(picture(seed)) for seed in range(32)])
    question = Question(model, text, None, videos=[frames])
    # transformers' forward does not pass this argument on.
    features = functools.partialmethod(
        transformers.Gemma4Model.get_video_features, num_frames_per_video=torch.tensor([32])
    )
    monkeypatch.setattr(transformers.Gemma4Model, "get_video_features", features)
    with launch(model, env=TORCH, chunked_prefill_size=256, max_total_tokens=4096, context_length=4096) as engine:
        assert question.error(engine.generate(**question.request(video_data=[frames]))) < 3 * TOLERANCE


@pytest.mark.full
@pytest.mark.simulator
@pytest.mark.parametrize("draft", [None, drafts.ngram], ids=["plain", "n-grams"])
@pytest.mark.parametrize("name", WITH_IMAGES)
def test_each_published_class(name, draft):
    model = models.published(name, window=300)
    template = transformers.AutoProcessor.from_pretrained(model).chat_template
    questions = [Question(model, "." * 20 * seed + template, [picture(seed)]) for seed in (0, 1)]
    options = POOL | {"chunked_prefill_size": 32, "context_length": 512} | (draft(model) if draft else {})
    with launch(model, env=TORCH, **options) as engine:
        assert_right_everywhere(engine, questions[0], 3 * TOLERANCE)
        engine.flush_cache()
        engine.in_workers(retract_often)
        outputs = engine.together([each.request() for each in questions])
    assert any(output["meta_info"]["num_retractions"] for output in outputs)
    assert max(each.error(output) for each, output in zip(questions, outputs, strict=True)) < 3 * TOLERANCE
