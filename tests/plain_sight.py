"""A model that finds its own pictures, by its own processor, so that the plain loops can run it as one of text.

It shares no code with Covey.
"""

import torch

from tests import plain, tiny, vision


def chat_of(row):
    """A row of `vision.ask`: its pictures, and then its words."""
    pictures = row.get("images") or [row.get("image")]
    return [vision.user(*filter(None, pictures), row["prompt"][0]["content"])]


def processed(processor, chat):
    options = {"add_generation_prompt": True, "tokenize": True, "return_dict": True, "return_tensors": "pt"}
    return dict(processor.apply_chat_template([chat], **options))


class Seeing(torch.nn.Module):
    """It knows each chat by its ids, so no two may have the same."""

    def __init__(self, model, processor, chats):
        super().__init__()
        self.inner = model
        self.prompts = [processed(processor, chat) for chat in chats]

    @property
    def device(self):
        return self.inner.device

    @property
    def score(self):
        return self.inner.score

    def base_model(self, input_ids):
        return self._run(self.inner.base_model, input_ids)

    def forward(self, input_ids):
        return self._run(self.inner, input_ids)

    def _run(self, part, ids):
        """The model would count a placeholder in the completion, so that is put back only for the embeddings."""
        starts = ids[0].tolist()
        (prompt,) = (x for x in self.prompts if x["input_ids"][0].tolist() == starts[: x["input_ids"].shape[1]])
        inputs = {name: x.to(self.device) for name, x in prompt.items()}
        length = inputs["input_ids"].shape[1]
        for name in {"token_type_ids", "mm_token_type_ids", "moe_mm_token_type_ids", "attention_mask"} & inputs.keys():
            inputs[name] = torch.cat([inputs[name], torch.full_like(ids[:, length:], name == "attention_mask")], 1)
        if (across := inputs.get("cross_attention_mask")) is not None:
            inputs["cross_attention_mask"] = torch.cat([across, *[across[:, -1:]] * (len(starts) - length)], 1)
        is_drawn = ids == vision.PLACEHOLDER
        is_drawn[:, :length] = False
        inputs["input_ids"] = ids.masked_fill(is_drawn, 1)
        if not is_drawn.any() or self.inner.config.model_type == "gemma4":  # which reads one as its padding
            inputs["input_ids"] = ids.masked_fill(is_drawn, 0)
            return part(**inputs, use_cache=False)
        embeddings = self.inner.get_input_embeddings()
        with embeddings.register_forward_pre_hook(lambda _, given: given[0].masked_fill(is_drawn, vision.PLACEHOLDER)):
            return part(**inputs, use_cache=False)


def assert_same_update(start, ours, theirs, tolerance=1e-4):
    """For the tower and for the rest, each by its own size. A part that did not move must not."""
    for is_tower in (True, False):
        before, found, expected = (
            {name: weight for name, weight in tiny.weights(model).items() if ("vis" in name) == is_tower}
            for model in (start, ours, theirs)
        )
        moved, error = (
            torch.cat([(other[name].cpu() - expected[name].cpu()).flatten() for name in before]).norm()
            for other in (before, found)
        )
        assert error <= tolerance * moved, f"off by {error:.2g} where {'the tower' * is_tower} moved by {moved:.2g}"
    plain.assert_same_update(start, ours, theirs, tolerance)
