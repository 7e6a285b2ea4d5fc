"""Contexts with pictures, and the model's own forward on each row alone, to hold samples to."""

import pytest
import torch

from covey.concurrency import run_all
from covey.generate.draws import Filters, draw
from covey.generate.protocol import Request
from covey.pictures import Pictures, PictureToken, pictures_in, plain_ids
from covey.trace import Segment
from tests import vision

WORD = 20  # a letter, in every family


class Scene:
    """A model that sees, and contexts for it."""

    def __init__(self, family, **options):
        window = {"sliding_window": 11} if family == "gemma3" else {}
        self.model, self.processor = vision.built(family, **window)
        self.reference = vision.model(family, **window)
        self.network = vision.trainer(family, model=self.model, **options)._run.engine.network

    def shown(self, *seeds):
        """The ids of some pictures, which differ in shape."""
        slots = "<|vision_start|>{}<|vision_end|>" if "Qwen" in type(self.model).__name__ else "{}"
        images = [vision.picture(seed, 24 + 8 * (seed % 3), 40 - 16 * (seed % 2)) for seed in seeds]
        pictures = Pictures(images, slots.format(self.processor.image_token) * len(seeds))
        return tuple(pictures.marked(pictures.processed(self.processor)["input_ids"][0].tolist(), [vision.PLACEHOLDER]))

    @torch.no_grad()
    def distribution(self, context, completion):
        """The model would count a plain placeholder, so that is put back only for the embeddings."""
        row = torch.tensor([plain_ids(context) + list(completion)])
        is_shown = torch.tensor([[isinstance(token, PictureToken) for token in (*context, *completion)]])
        is_word = (row == vision.PLACEHOLDER) & ~is_shown
        inputs = {}
        if images := [image for pictures in pictures_in(context) for image in pictures.images]:
            inputs = self.processor(images=[images], text=self.processor.image_token * len(images), return_tensors="pt")
        inputs = dict(inputs) | {name: is_shown.long() for name in inputs if name.endswith("type_ids")}
        inputs |= {"input_ids": row.masked_fill(is_word, 1), "attention_mask": torch.ones_like(row)}
        embeddings = self.reference.get_input_embeddings()
        with embeddings.register_forward_pre_hook(lambda _, ids: row if ids[0].shape == row.shape else None):
            return self.reference(**inputs, use_cache=False).logits[0, len(context) - 1 : -1].log_softmax(-1)

    def sample(self, generator, requests, rows=16):
        with generator.serving(self.network, rows):
            segments = run_all(map(generator.generate, requests))
        self.check(zip(requests, segments, strict=True), is_filtered=generator.filters != Filters())
        return segments

    def check(self, answers, is_filtered=False):
        for request, segment in answers:
            context, length = request.context.path(), len(segment.ids)
            logprobs = self.distribution(context, segment.ids)
            expected = logprobs[range(length), segment.ids]
            assert segment.logprobs == pytest.approx(expected.tolist(), abs=1e-4)
            if not is_filtered:
                uniforms = torch.from_numpy(request.uniforms()[:length])
                assert list(segment.ids) == draw(logprobs, logprobs, uniforms).tokens.tolist()


def groups(contexts, size=2, limit=6, **options):
    places = [(place, sibling) for place in range(len(contexts)) for sibling in range(size)]
    return [Request(Segment(tuple(contexts[key[0]])), limit, key, **options) for key in places]


def mixed_contexts(scene):
    """One picture under two questions, another, two at once, none, and a plain placeholder on each side of one."""
    first, word = scene.shown(0), (WORD,)
    around = (vision.PLACEHOLDER, WORD)
    contexts = [first + word, first + word * 3, scene.shown(3) + word, word + scene.shown(1, 2) + word, word * 5]
    return [*contexts, around + first + around]
