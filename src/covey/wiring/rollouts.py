"""The sampler, with its generator and its agents; and the scorer."""

import functools
from typing import Any
from weakref import WeakKeyDictionary

from covey.arguments import Arguments
from covey.config.common import TrainerConfig
from covey.console import log
from covey.errors import UsageError
from covey.footprint import optimizer_bytes
from covey.generate import options as sampling
from covey.generate.graphs import Graphs
from covey.generate.paged import PagedGenerator, check_cache_budget
from covey.generate.plain import PlainGenerator
from covey.generate.protocol import Generator
from covey.generate.text import id_count
from covey.models.backbone import Capability
from covey.models.loading import Loader
from covey.parallel.engine import Engine
from covey.rollout.desk import Desk
from covey.rollout.reward_model import is_reward_model, load_reward_model
from covey.rollout.rewards import RewardRule
from covey.rollout.sampler import Fallback, Sampler
from covey.rollout.scorer import Scorer, distinct_names
from covey.wiring.agents import agent_of, own_reward_names
from covey.wiring.footprint import count_of, room_to_sample, rows_at_once
from covey.wiring.models import reward_type
from covey.wiring.prompts import Datasets
from covey.wiring.vllm import vllm_generator

# A run's parts are made again when its options change, but its engine stays, and so does what it has warned of.
_warnings: WeakKeyDictionary[Engine, set[str]] = WeakKeyDictionary()


def _said(engine: Engine) -> set[str]:
    return _warnings.setdefault(engine, set())


def sampler_of(
    args: TrainerConfig, given: Arguments, engine: Engine, datasets: Datasets, before: Sampler | None = None
) -> Sampler:
    """before: the sampler so far, when a run's options have changed. Its episodes go on, and so does a vLLM engine."""
    running = before.generator if before else None
    tokenizer = datasets.encoder.tokenizer
    stop_ids = sampling.stop_ids(args, engine.network.policy.model, tokenizer)
    from_shards = engine.shards_weights and not (args.ds3_gather_for_generation or args.use_vllm)
    if from_shards and running is None:
        log.info("Sampling from the shards, which gathers each layer once per token.")
    generator = _generator(args, given, engine, datasets, stop_ids, from_shards, running)
    _check_staleness(args, given, generator)
    fallback = None
    if engine.shards_weights and not from_shards and _is_paged(args, engine):
        on_shards = _generator(args, given, engine, datasets, stop_ids, from_shards=True, running=running)
        fallback = Fallback(on_shards, room_to_sample(args, engine, datasets))
    return Sampler(
        generator,
        agent_of(args, given, datasets, stop_ids, _said(engine)),
        engine,
        tokenizer,
        id_count(tokenizer),
        stop_ids,
        max_tokens=args.max_completion_length,
        context=min(filter(None, (datasets.context, args.use_vllm and args.vllm_max_model_length)), default=None),
        rows=rows_at_once(args, engine.world.device),
        max_turn_tokens=args.max_turn_length,
        from_shards=from_shards,
        generator_gathers=args.use_vllm,
        fallback=fallback,
        rollout_func=given.rollout_func,
        stop_strings=sampling.stop_strings(args),
        said=_said(engine),
        desk=before.desk if before else Desk(),
    )


def _check_staleness(args: TrainerConfig, given: Arguments, generator: Generator) -> None:
    if args.max_staleness and given.rollout_func:
        raise UsageError(
            "A rollout_func returns only when it is done, so max_staleness cannot overlap it. Pass an agent."
        )
    if args.max_staleness and generator.logprob_temperature != args.temperature:
        raise UsageError(
            "max_staleness needs the sampler's log-probs, which this vLLM gives at a temperature of 1 only. Set that, "
            "or drop top_k, top_p, min_p and repetition_penalty."
        )


def _is_paged(args: TrainerConfig, engine: Engine) -> bool:
    can_page = engine.network.policy.has(Capability.PAGED_DECODING)
    return can_page and not (args.use_vllm or sampling.only_in_generate(args))


def _generator(
    args: TrainerConfig,
    given: Arguments,
    engine: Engine,
    datasets: Datasets,
    stop_ids: list[int],
    from_shards: bool,
    running: Generator | None,
) -> Generator:
    longest = datasets.longest_row(args.max_completion_length)
    filters = sampling.filters_of(args)
    only_in_generate = sampling.only_in_generate(args)
    is_paged = _is_paged(args, engine)
    if args.max_cache_tokens and (given.rollout_func or not is_paged):
        raise UsageError("max_cache_tokens is the budget of paged decoding, which this run does not use. Unset it.")
    if is_paged:
        if args.max_cache_tokens and longest and datasets.longest_prompt():
            check_cache_budget(args.max_cache_tokens, longest)
        return PagedGenerator(
            filters,
            stop_ids,
            args.temperature,
            max_cache_tokens=args.max_cache_tokens,
            graphs=Graphs() if engine.world.device.type == "cuda" and not from_shards else None,
            swaps_linears=not from_shards,
            can_retry=not from_shards,
        )
    if args.use_vllm:
        return vllm_generator(args, engine, datasets, filters, stop_ids, given.has_turns, running)
    if from_shards or (
        engine.shards_weights and running is None and not engine.can_gather(_state_to_come(args, engine))
    ):
        raise UsageError("`generate` needs the whole model on each device, but its weights are not gathered.")
    if only_in_generate and running is None:
        log.info(f"Sampling with `generate`, as paged decoding lacks {', '.join(only_in_generate)}.")
    return PlainGenerator(filters, stop_ids, args.temperature, only_in_generate)


def _state_to_come(args: TrainerConfig, engine: Engine) -> int:
    """The optimizer's, on each process. It exists only after the first step."""
    return optimizer_bytes(args.optim) * count_of(engine.trained.values()) // engine.world.size


def scorer_of(
    args: TrainerConfig,
    given: Arguments,
    engine: Engine,
    tokenizer: Any,
    loader: Loader,
    may_read_ids: bool,
    has_turns: bool,
) -> tuple[Scorer, RewardRule]:
    """A reward model that has been loaded before comes as its RewardModel, and is taken as it is."""
    load = functools.partial(
        load_reward_model,
        policy_tokenizer=tokenizer,
        loader=loader,
        engine=engine,
        rows=args.local_rollout_forward_batch_size or args.per_device_train_batch_size,
        may_read_ids=may_read_ids,
        autocast=reward_type(args, engine.world.device),
    )
    said = _said(engine)
    said.add(f"column {args.prompt_column}")  # rewards get it as `prompts`, whatever its name
    pairs = zip(given.rewards, given.reward_tokenizers, strict=True)
    sources = [load(source, own_tokenizer) if is_reward_model(source) else source for source, own_tokenizer in pairs]
    names = distinct_names(sources, taken=own_reward_names(given))
    rule = RewardRule(
        weights=dict(zip(names, args.reward_weights or (), strict=False)),
        unfinished_score=args.penalty_reward_value if args.non_eos_penalty else None,
        unfinished_penalty=args.missing_eos_penalty or 0.0,
        said=said,
    )
    by_name = dict(zip(names, sources, strict=True))
    return Scorer(by_name, tokenizer, engine.world, said, args.score_by_group, has_turns), rule
