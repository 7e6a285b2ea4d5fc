"""The datasets, as streams of encoded prompts."""

import itertools
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from covey.arguments import Arguments
from covey.calling import parameters_of
from covey.config.common import TrainerConfig
from covey.data.encoding import PromptEncoder
from covey.data.picture_ids import PictureEncoder
from covey.data.picture_rows import PictureFinder
from covey.data.rows import Rows, open_rows
from covey.data.stream import PromptStream
from covey.models.processors import tokenizer_of
from covey.wiring.tools import tools_of


def training_rows(args: TrainerConfig, given: Arguments) -> Rows | None:
    if given.train_dataset is None:
        return None
    rows = open_rows(given.train_dataset, prompt_column=args.prompt_column, needs_prompts=_needs_prompts(given))
    return replace(rows, choices=given.choices)


def _needs_prompts(given: Arguments) -> bool:
    """A factory's reset may write them, and so may an agent that names none."""
    return not (given.factories or (given.agent and "prompt" not in parameters_of(given.agent)))


class _BlankRows:
    """In place of a dataset, where an environment's reset writes each prompt."""

    def __iter__(self) -> Iterator[dict[str, Any]]:
        return itertools.repeat({"prompt": [{"role": "user", "content": ""}]})


class Datasets:
    """The training prompts and the held-out ones, and what their lengths tell.

    context: the most tokens that the model takes.
    has_pictures: the prompts do. Without that, there may be `pictures` all the same, for those in replies.
    """

    def __init__(
        self,
        args: TrainerConfig,
        given: Arguments,
        context: int | None,
        shows_bars: bool,
        model_sees: bool = False,
        wants_pixels: bool = False,
        pictures: PictureEncoder | None = None,
        has_pictures: bool = False,
    ) -> None:
        self.processing_class = given.tokenizer
        self.has_pictures = has_pictures
        self.prompt_column = args.prompt_column
        self.max_prompt_length = args.max_prompt_length
        self.context = context
        self.shows_bars = shows_bars
        self.choices = given.choices
        self.rows_give_the_prompts = not (
            given.environment or given.environment_factory or given.agent or given.rollout_func
        )
        self.encoder = PromptEncoder(
            tokenizer_of(given.tokenizer),
            context=context,
            max_prompt_length=args.max_prompt_length,
            overlong_prompts=args.overlong_prompts,  # type: ignore[arg-type]
            chat_template_kwargs=args.chat_template_kwargs,  # type: ignore[arg-type]
            as_chat=args.as_chat,
            system_prompt=args.system_prompt,
            tools=tools_of(given),
            may_be_blank=not _needs_prompts(given),
            pictures=pictures,
            finder=PictureFinder(model_sees, has_pictures, args.hide_image_column, wants_pixels),
        )
        self.train: PromptStream | None = None
        if rows := training_rows(args, given):
            seed = args.seed if args.data_seed is None else args.data_seed
            self.train = PromptStream(rows, self.encoder, shuffle=args.shuffle_dataset, seed=seed, progress=shows_bars)
        elif None in given.factories:
            self.train = PromptStream(open_rows(_BlankRows()), self.encoder, shuffle=False, seed=0)
        self.held_out = self.open_held_out(given.eval_dataset)

    @property
    def processor(self) -> Any:
        """None in a run on text."""
        return self.encoder.pictures and self.encoder.pictures.processor

    @property
    def may_have_pictures(self) -> bool:
        return any(stream.may_have_pictures for stream in filter(None, (self.train, *self.held_out.values())))

    def open_held_out(self, dataset: Any, name: str = "eval_dataset") -> dict[str, PromptStream]:
        """By the infix of their metrics: none for one dataset, and the names for a dict of them."""
        named = {f"{key}_": part for key, part in dataset.items()} if isinstance(dataset, dict) else {"": dataset}
        streams = {}
        for infix, part in named.items():
            if part is not None:
                rows = open_rows(
                    part,
                    prompt_column=self.prompt_column,
                    name=name,
                    needs_prompts=not self.encoder.may_be_blank,
                )
                rows = replace(rows, choices=self.choices)
                streams[infix] = PromptStream(rows, self.encoder, shuffle=False, seed=0, progress=self.shows_bars)
        return streams

    def longest_prompt(self) -> int | None:
        """Where the datasets tell."""
        streams = list(filter(None, (self.train, *self.held_out.values())))
        if not streams or any(each.lengths is None for each in streams) or not self.rows_give_the_prompts:
            return None
        longest = max(int(each.lengths.max()) + each.doubt for each in streams if each.lengths is not None)
        return min(longest, self.max_prompt_length or longest)

    def longest_row(self, max_completion_length: int) -> int | None:
        """The most tokens that a prompt with its completion can have, where that is known."""
        prompt = self.longest_prompt() or self.max_prompt_length
        return min(filter(None, (prompt and prompt + max_completion_length, self.context)), default=None)
