"""Pictures through vLLM: what it is sent, and with the mark, what a real one makes of that."""

import base64
import io

import pytest
import torch
from peft import LoraConfig
from PIL import Image

from covey import TrainingError, UsageError
from covey.generate.vllm_pictures import Slots
from covey.pictures import Pictures
from tests import tiny, vision
from tests.engines.mock_vllm import MockServer, Refusal
from tests.engines.test_vllm import GAP, colocated
from tests.engines.test_vllm_server import served

ROUTE = "/inference/v1/generate"
HEADS = {"num_attention_heads": 2, "head_dim": 64}  # of a size that vLLM has kernels for


class Slides:
    """It replies with another picture each time."""

    def reset(self, **row):
        self.turns = 0

    def step(self, text):
        self.turns += 1
        return [vision.picture(self.turns), "and?"], len(text) / 10, self.turns == 3


@pytest.mark.parametrize("family", vision.FAMILIES)
def test_each_picture_goes_back_to_one_slot(family):
    processor = vision.processor(family)
    slot, texts, context = processor.image_token, [], []
    for text in (f"<user>a{slot}or{slot}{slot}?", "b", slot, slot, "c"):
        pictures = Pictures([vision.picture(seed, 16 + 8 * seed) for seed in range(text.count(slot))], text)
        ids = (
            pictures.processed(processor)["input_ids"][0].tolist() if slot in text else processor.tokenizer.encode(text)
        )
        context += pictures.marked(ids, [vision.PLACEHOLDER])
        texts.append(text)
    assert Slots(processor).narrowed(context) == processor.tokenizer.encode("".join(texts))


class SeeingServer(MockServer):
    """It widens slots with its own processor, and draws the likeliest token."""

    def __init__(self, folder, processor):
        super().__init__(folder, vision.model("idefics3", seed=9), max_model_len=512)
        self.processor = processor
        self.routes[ROUTE] = self.generate

    @torch.no_grad()
    def generate(self, body):
        if not body:
            raise Refusal(400)
        files = [base64.b64decode(part["url"].removeprefix("data:image/png;base64,")) for part in body["content_parts"]]
        images = [Image.open(io.BytesIO(file)) for file in files]
        inputs = self.processor(text=self.processor.decode(body["token_ids"]), images=images, return_tensors="pt")
        with self.lock:
            best = self.model(**inputs, use_cache=False).logits[0, -1].log_softmax(-1).max(-1)
        choice = {"token_ids": [int(best.indices)], "logprobs": {"content": [{"logprob": float(best.values)}]}}
        choices = [choice | {"index": index} for index in range(body["sampling_params"]["n"])]
        return {"choices": choices, "prompt_token_ids": inputs["input_ids"][0].tolist(), "usage": {}}


@pytest.fixture
def mock(tmp_path):
    server = SeeingServer(tmp_path / "served", vision.processor("idefics3"))
    yield server
    server.close()


def trainer_on(server, family="idefics3", **options):
    return vision.trainer(family, use_vllm=True, vllm_mode="server", vllm_server_base_url=server.url, **options)


def test_a_server_gets_the_pictures_once_a_group_and_the_towers_weights(mock):
    def by_place(completions, **_):
        return list(range(len(completions)))

    trainer = trainer_on(mock, max_completion_length=1, reward_funcs=by_place)
    assert trainer.update(trainer.sample())[GAP] < 1e-4
    assert [body["sampling_params"]["n"] for body in mock.bodies(ROUTE) if body] == [4, 4, 4]
    assert len(mock.bodies("/reset_encoder_cache")) == 1
    torch.testing.assert_close(tiny.weights(mock.model), tiny.weights(vision.model("idefics3")))


def test_a_server_whose_processor_differs_stops_the_run(mock):
    mock.processor.image_processor.do_image_splitting = False
    with pytest.raises(TrainingError, match=r"vLLM made \d+ tokens .* trainer's processor was saved to"):
        trainer_on(mock, max_completion_length=1).sample()


def test_a_server_that_cannot_take_pictures_is_refused_at_the_start_if_the_prompts_have_some(mock):
    def forbidden(_):
        raise Refusal(403)

    mock.routes[ROUTE] = forbidden
    with pytest.raises(UsageError, match="--enable-scale-out"):
        trainer_on(mock)
    mock.model.config.text_config.save_pretrained(mock.settings["model"])
    with pytest.raises(UsageError, match="runs the language model alone"):
        trainer_on(mock)
    trainer = trainer_on(mock, train_dataset=[vision.ask("what?")], environment=Slides)
    assert trainer._run.sampler.generator.sampling.banned == vision.PLACEHOLDER


def assert_follows(trainer):
    """The same pictures come again after each update, so features that vLLM had kept would show."""
    trainer.train()
    gaps = [line[GAP] for line in trainer.state.log_history]
    print("largest gaps:", gaps)
    assert len(gaps) == 3 and max(gaps) < 1e-3


LONG_STEPS = {"max_steps": 3, "learning_rate": 3e-3}


@pytest.mark.vllm
@pytest.mark.parametrize("family", ["idefics3", "llava", "gemma3"])
def test_a_real_engine_follows_a_tower_that_trains(family):
    if family != "idefics3":
        pytest.importorskip("torchvision", reason="vLLM's own code for this family imports it")
    assert_follows(vision.trainer(family, model=vision.model(family, **HEADS), **colocated(), **LONG_STEPS))


TURNS = {"environment": Slides, "reward_funcs": None, "max_turn_length": 4, "max_completion_length": 120}
TURNS |= {"top_k": 20}  # vLLM then reports the log-probs of the whole vocabulary, with the slot that it never draws


@pytest.mark.vllm
def test_a_real_engine_takes_pictures_in_replies_and_lora_on_the_tower():
    given = {"model": vision.model("idefics3", **HEADS), "peft_config": LoraConfig(target_modules="all-linear")}
    assert_follows(vision.trainer("idefics3", **given, **colocated(), **LONG_STEPS, **TURNS))


@pytest.mark.vllm
def test_a_real_server_follows_a_tower_that_trains_with_pictures_in_replies_too(tmp_path):
    vision.saved(tmp_path, "idefics3", seed=9, **HEADS)
    with served(tmp_path, "--enable-scale-out", "--logprobs-mode", "raw_logprobs") as server:
        for options in ({}, TURNS):
            assert_follows(trainer_on(server, model=vision.model("idefics3", **HEADS), **LONG_STEPS, **options))
