"""Whether a run sees pictures, and with which processor."""

import copy
import dataclasses
from typing import Any

from covey.arguments import Arguments
from covey.config.common import TrainerConfig
from covey.console import log
from covey.data.images import UnexpectedPicture, need_pillow
from covey.data.picture_ids import PictureEncoder
from covey.errors import UsageError
from covey.models.loading import Loader, name_of
from covey.models.processors import placeholders_of, reads_pictures, tokenizer_of
from covey.wiring.prompts import Datasets


def first_datasets(
    args: TrainerConfig, given: Arguments, loader: Loader, context: int | None, shows_bars: bool, expects_pictures: bool
) -> Datasets:
    """A new trainer's. They are read as text until a picture turns up, so that text pays nothing for pictures."""
    config = loader.config(given.model)
    placeholders = placeholders_of(config)
    is_bare = given.tokenizer is not None and not reads_pictures(given.tokenizer) and not args.processor_kwargs
    read = (context, shows_bars, bool(placeholders), is_bare)
    found = UnexpectedPicture("A prompt")
    if not expects_pictures:
        tokenizer = given.tokenizer or loader.tokenizer(given.model, "processing_class")
        try:
            datasets = Datasets(args, dataclasses.replace(given, tokenizer=tokenizer), *read)
        except UnexpectedPicture as error:
            found = error
        else:
            may_come = given.has_turns or datasets.may_have_pictures
            is_asked_for = reads_pictures(given.tokenizer) or bool(args.processor_kwargs)
            if placeholders and not is_bare and (may_come or (is_asked_for and given.train_dataset is None)):
                is_needed = bool(args.processor_kwargs) or (is_asked_for and may_come)
                datasets.encoder.pictures = _in_case(args, given, loader, placeholders, is_needed)
            if not args.processor_kwargs:
                return datasets
            if datasets.processor is None:
                raise UsageError("processor_kwargs would do nothing, as the prompts have no pictures.")
            with_it = dataclasses.replace(given, tokenizer=datasets.processor)  # so that its settings are saved
            return Datasets(args, with_it, *read, datasets.encoder.pictures)
    try:
        if not placeholders:
            sees = any(getattr(config, name, None) for name in ("vision_config", "image_token_id"))
            fault = "takes pictures in a way that Covey does not know" if sees else "reads text only"
            raise UsageError(
                f"{found.where} has a picture, but {name_of(given.model) or 'the model'} ({config.model_type}) "
                f"{fault}. Use a vision-language model such as SmolVLM, or remove the picture."
            )
        processor = _processor(args, given, loader)
        loader.needs_towers = True
        pictures = PictureEncoder(processor, placeholders)
        return Datasets(args, dataclasses.replace(given, tokenizer=processor), *read, pictures, has_pictures=True)
    except UsageError as error:
        if found.hint:
            error.args = (f"{error} {found.hint}",)
        raise


def see_alike(loader: Loader, one: Any, other: Any) -> bool:
    """Whether one processor serves both models."""

    def traits(config: Any) -> tuple[Any, ...]:
        tower = [getattr(getattr(config, "vision_config", None), name, None) for name in ("image_size", "patch_size")]
        return config.model_type, config.get_text_config().vocab_size, placeholders_of(config), tower

    return traits(loader.config(one)) == traits(loader.config(other))


def edited_datasets(args: TrainerConfig, given: Arguments, before: Datasets, shows_bars: bool) -> Datasets:
    """The networks hold the first processor, so only its tokenizer's and its template's part can change."""
    pictures = before.encoder.pictures
    if pictures and _image_processor(given.tokenizer) is not _image_processor(before.processing_class):
        raise UsageError("A trainer keeps the processor that it was made with. Pass processing_class at first.")
    read = (before.context, shows_bars, before.encoder.finder.model_sees, before.encoder.finder.wants_pixels)
    try:
        datasets = Datasets(args, given, *read)
    except UnexpectedPicture:
        if pictures is None:
            raise
        return Datasets(args, given, *read, pictures, has_pictures=True)
    datasets.encoder.pictures = pictures
    return datasets


def _image_processor(given: Any) -> Any:
    return getattr(given, "image_processor", None)


def _in_case(
    args: TrainerConfig, given: Arguments, loader: Loader, placeholders: list[int], is_needed: bool
) -> PictureEncoder | None:
    """A reply or a later row may have a picture. Without a processor the run goes on, as it may well have none."""
    if not loader.has_towers(given.model, given.peft_config):
        return None
    try:
        return PictureEncoder(_processor(args, given, loader), placeholders, is_in_case=not is_needed)
    except UsageError as error:
        if args.processor_kwargs:
            raise
        log.debug(f"The run is on text only: {error}")
        return None


def _processor(args: TrainerConfig, given: Arguments, loader: Loader) -> Any:
    """The user's, or else the model's, with the user's tokenizer in it if there is one."""
    need_pillow()
    if reads_pictures(given.tokenizer):
        if args.processor_kwargs:
            raise UsageError("processor_kwargs is for a processor that Covey loads. Set them on the one that you pass.")
        return given.tokenizer
    processor = loader.processor(given.model, dict(args.processor_kwargs or {}))  # type: ignore[arg-type]
    if given.tokenizer is None:
        processor.chat_template = processor.chat_template or processor.tokenizer.chat_template
        return processor
    tokenizer = tokenizer_of(given.tokenizer)
    if not processor.tokenizer.get_vocab().items() <= tokenizer.get_vocab().items():
        raise UsageError("Pictures need a processor, and the model's has other ids than processing_class. Pass one.")
    processor = copy.copy(processor)
    processor.tokenizer = tokenizer
    processor.chat_template = tokenizer.chat_template or processor.chat_template
    return processor
