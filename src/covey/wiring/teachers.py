"""The teachers: from the config's options to frozen networks."""

from typing import Any, NamedTuple

from covey.arguments import Arguments, init_kwargs_by_teacher
from covey.config.algorithms import DistillationConfig
from covey.config.common import TrainerConfig
from covey.config.fields import snapshot
from covey.console import log
from covey.data.picture_ids import PictureEncoder
from covey.errors import UsageError
from covey.learn.teachers import Teacher, Teachers
from covey.models.backbone import unwrapped
from covey.models.loading import Loader, context_of, fingerprint, is_name, name_of
from covey.models.network import Network
from covey.models.processors import placeholders_of
from covey.models.roles import probe_frozen
from covey.models.teachers import check_vocabulary, narrow_without_loss, process_alike, second_handle
from covey.models.towers import drop_weights, unused_weights
from covey.parallel.engine import Engine
from covey.trace import teacher_name
from covey.wiring.models import loader_of, place_reference, set_quantised_types
from covey.wiring.prompts import Datasets


class Source(NamedTuple):
    """A teacher before it is loaded."""

    key: Any  # None for a lone one
    model: Any  # a name, or the user's own
    args: TrainerConfig  # with its own `model_init_kwargs`
    loader: Loader

    @property
    def title(self) -> str:
        return "the teacher" if self.key is None else f"the teacher {self.key!r}"


def sources_of(args: TrainerConfig, given: Arguments, engine: Engine) -> list[Source]:
    if not isinstance(args, DistillationConfig):
        return []
    sources = []
    for key, options in _options_by_teacher(args, given).items():
        model = given.teachers[key]
        own_args = snapshot(args)
        own_args.model_init_kwargs = options
        loader = loader_of(own_args, Arguments(model=model, rewards=[]), engine)
        loader.needs_every_weight = True
        sources.append(Source(key, model, own_args, loader))
    return sources


def _options_by_teacher(args: DistillationConfig, given: Arguments) -> dict[Any, dict[str, Any]]:
    """For `from_pretrained`."""
    teachers = given.teachers
    options = init_kwargs_by_teacher(given.teacher_model, args.teacher_model_init_kwargs)
    revision = args.teacher_model_revision
    if any(each and not is_name(teachers[key]) for key, each in options.items()):
        raise UsageError("teacher_model_init_kwargs does not apply to a teacher that is already loaded. Pass its name.")
    if revision and not any(map(is_name, teachers.values())):
        raise UsageError("teacher_model_revision does not apply to a teacher that is already loaded. Pass its name.")
    named = {"revision": revision} if revision else {}
    return {key: named | options[key] if is_name(model) else {} for key, model in teachers.items()}


def check_teachers(sources: list[Source], student: Any, loader: Loader, datasets: Datasets) -> None:
    """Before any weight is loaded: each must read the student's ids, and its pictures, as the student does."""
    encoder = datasets.encoder
    for source in sources:
        size = loader.config(student).get_text_config().vocab_size
        check_vocabulary(source.title, source.model, source.loader, encoder.tokenizer, size)
        if encoder.pictures and (fault := _fault_in_seeing(source, student, loader, encoder.pictures)):
            if datasets.has_pictures or source.args.processor_kwargs:
                raise UsageError(f"This run has pictures, but {source.title} {fault}. Use one of the student's family.")
            log.info(f"The run is on text only, as {source.title} {fault}.")
            encoder.pictures = None
    for source in sources:
        source.loader.needs_towers = encoder.pictures is not None


def _fault_in_seeing(source: Source, student: Any, loader: Loader, pictures: PictureEncoder) -> str | None:
    """A user's change to the student's processor holds for both, if the two were stored alike."""

    def stored(model: Any, its_loader: Loader) -> Any:
        try:
            return its_loader.processor(model, dict(source.args.processor_kwargs or {}))  # type: ignore[arg-type]
        except UsageError:
            return None

    if not (placeholders := placeholders_of(source.loader.config(source.model))):
        return "reads text only"
    if set(placeholders) != pictures.placeholders:
        return "puts a picture at other ids"
    if (theirs := stored(source.model, source.loader)) is None:
        log.info(f"No processor came with {source.title}, so it is shown pictures as the student is.")
        return None
    if process_alike(pictures.processor, theirs, pictures.slot):
        return None
    ours = stored(student, loader)
    is_alike = ours is not None and process_alike(ours, theirs, pictures.slot)
    return None if is_alike else "has a processor that makes other tokens or tensors of a picture"


def shared_context(sources: list[Source], context: int | None) -> int | None:
    """The most tokens that the student, whose own that is, and every teacher can take."""
    for source in sources:
        own = context_of(source.loader.config(source.model))
        if own and own < (context or own + 1):
            log.warning(f"The context of {source.title} is shorter than the student's, so rows end at {own:,} tokens.")
            context = own
    return context


def load_teachers(sources: list[Source], student: Network, engine: Engine, longest: int | None) -> Teachers | None:
    """Before the student is sharded. longest: the most tokens that a row can have, if that is known."""
    loaded = {teacher_name(each.key): _load(each, student, engine, longest) for each in sources}
    return Teachers(loaded, engine.shards_weights, engine.world.device) if loaded else None


def _load(source: Source, student: Network, engine: Engine, longest: int | None) -> Teacher:
    model = source.model
    is_own = is_name(model)
    if not is_own and not set(model.parameters()).isdisjoint(x for x in student.parameters() if x.requires_grad):
        raise UsageError(f"The student trains weights of {source.title}, which would move with it. Pass a copy.")
    loaded = source.loader.causal(model if is_own else second_handle(model))
    if any(weight.is_meta for weight in loaded.parameters()):
        raise UsageError(
            f"Some weights of {source.title} are offloaded. Shard it, quantise it or give it more devices."
        )
    network = Network(loaded, student.temperature, student.autocast).requires_grad_(False).eval()
    probe_frozen(network, student.policy, longest, source.title.removeprefix("the "))
    towers = set() if student.policy.sight else unused_weights(network)
    digest = f"a model whose weights come to {fingerprint(network, left_out=towers):.8g}"
    teacher = Teacher(network, source.key, name_of(model), digest, len(unwrapped(loaded).get_input_embeddings().weight))
    drop_weights(network, towers)
    set_quantised_types(source.args, network, is_own)
    if is_own and network.is_fp32 and not engine.shards_weights:
        narrow_without_loss(network)
    place_reference(source.args, Arguments(model=None, rewards=[], ref_model=model), engine, network, student)
    return teacher
