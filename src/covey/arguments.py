"""What a trainer is given beside its config."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeVar

from covey.errors import UsageError
from covey.trace import TEACHER_COLUMN, teacher_name

Kept = TypeVar("Kept")


def listed(value: Any) -> list[Any]:
    """Where users may give none, one or several."""
    if value is None:
        return []
    return list(value) if isinstance(value, list | tuple) else [value]


def _by_name(value: Any) -> dict[Any, Any]:
    """Where users may give none, one or a dict. A lone one has the name None."""
    return dict(value) if isinstance(value, Mapping) else {} if value is None else {None: value}


def init_kwargs_by_teacher(teacher_model: Any, init_kwargs: Any) -> dict[Any, dict[str, Any]]:
    """`teacher_model_init_kwargs`, which a dict of teachers has by id, for each of `Arguments.teachers`."""
    teachers = _by_name(teacher_model)
    options = {None: init_kwargs or {}} if None in teachers else init_kwargs or {}
    by_name = {teacher_name(key): each for key, each in options.items() if isinstance(each, Mapping)}
    if len(by_name) < len(options) or by_name.keys() - set(map(teacher_name, teachers)):
        raise UsageError(
            f"With several teachers, teacher_model_init_kwargs must hold a dictionary for each of {list(teachers)} "
            f"that needs one, but its keys are {list(options)}."
        )
    return {key: dict(by_name.get(teacher_name(key), {})) for key in teachers}


@dataclass(frozen=True, kw_only=True)
class Arguments:
    """As the user gave them. A model may be a name or a loaded one."""

    model: Any
    rewards: list[Any]
    reward_tokenizers: list[Any] = field(default_factory=list)
    train_dataset: Any = None
    eval_dataset: Any = None
    tokenizer: Any = None  # or a processor, as may be each of reward_tokenizers
    callbacks: list[Any] = field(default_factory=list)
    optimizer: Any = None
    scheduler: Any = None
    ref_model: Any = None
    value_model: Any = None
    teacher_model: Any = None  # or a dict of them
    peft_config: Any = None
    quantization_config: Any = None
    tools: list[Callable[..., Any]] | None = None
    environment: Any = None
    environment_factory: Any = None  # or a dict of them
    agent: Callable[..., Any] | None = None
    rollout_func: Callable[[list[Any], int], dict[str, Any]] | None = None
    advantage_estimator: Callable[..., Any] | None = None
    objective: Callable[..., Any] | None = None
    trainer_class: type | None = None  # if it is the user's own
    _kept: dict[tuple[Any, int], Any] = field(default_factory=dict, repr=False, compare=False)

    @property
    def factories(self) -> dict[Any, Any]:
        return _by_name(self.environment_factory)

    @property
    def teachers(self) -> dict[Any, Any]:
        return _by_name(self.teacher_model)

    @property
    def choices(self) -> dict[str, list[Any]]:
        """The columns that are there for Covey alone, each with the values that a row may have, as text or not."""
        return {TEACHER_COLUMN: list(self.teacher_model)} if isinstance(self.teacher_model, Mapping) else {}

    @property
    def has_turns(self) -> bool:
        return bool(self.tools or self.environment or self.factories or self.agent)

    def kept(self, kind: Callable[[Any], Kept], function: Any) -> Kept:
        """`kind(function)`, made once. It outlasts the edits after which a run's parts are made again."""
        if (kind, id(function)) not in self._kept:
            self._kept[kind, id(function)] = kind(function), function
        return self._kept[kind, id(function)][0]
