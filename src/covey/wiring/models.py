"""The policy, with its adapter and any critic; and the reference."""

import dataclasses
import functools
import os
from contextlib import nullcontext
from typing import Any

import torch
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING

from covey.arguments import Arguments
from covey.config.common import TrainerConfig
from covey.console import log
from covey.cpu.products import has_instructions_for
from covey.data.picture_ids import PictureEncoder
from covey.errors import UsageError
from covey.generate.probe import probe_decoding
from covey.models import roles
from covey.models.adapters import adapted
from covey.models.backbone import unwrapped
from covey.models.loading import Loader, is_name
from covey.models.network import Network
from covey.models.precision import Types, recast, widen_when_called
from covey.models.probe import probe_training
from covey.models.quantized import compute_in, four_bit_layers_in_fp32
from covey.models.sight_probe import give_sight, keeping_the_trial, probe_sight, viewer_of
from covey.models.towers import tower_names, unused_weights
from covey.parallel.choosing import launcher_flag
from covey.parallel.engine import Engine, trained_weights
from covey.parallel.shards import fill_from_the_first, loading_for_shards
from covey.variables import LOADS_ON_ONE_PROCESS
from covey.wiring.prompts import Datasets


def loader_of(args: TrainerConfig, given: Arguments, engine: Engine) -> Loader:
    options: dict[str, Any] = dict(args.model_init_kwargs or {})  # type: ignore[arg-type]
    if options and not is_name(given.model):
        log.warning("model_init_kwargs does not apply to a model that is already loaded.")
    if quantization := given.quantization_config or options.get("quantization_config"):
        options = {"device_map": {"": engine.world.device}} | options | {"quantization_config": quantization}
    holding = functools.partial(loading_for_shards, engine.world) if engine.shards_weights else nullcontext
    loader = Loader(args.trust_remote_code, options, holding)
    if launcher_flag(LOADS_ON_ONE_PROCESS):  # so a model that the user has loaded may be zero on the others
        loader.adopt = functools.partial(fill_from_the_first, engine.world)
    return loader


def network_of(
    args: TrainerConfig,
    given: Arguments,
    engine: Engine,
    loader: Loader,
    longest: int | None,
    has_critic: bool,
    datasets: Datasets,
) -> Network:
    """longest: the most tokens that a row can have, if that is known."""
    pictures = datasets.encoder.pictures
    model = _policy(given, loader, pictures)
    network = Network(model, args.temperature, compute_type(args, engine.world.device))
    _warn_of_slow_bf16(network, engine.world.device)
    if has_critic and given.value_model is None:
        network.value_head = roles.value_head_for(network.policy)
    elif has_critic:
        network.critic = roles.load_critic(given.value_model, loader, datasets.encoder.tokenizer, given.rewards)
    if pictures:
        _give_sight(network, pictures, is_certain=datasets.has_pictures)
    engine.unused = unused_weights(network)
    trained = trained_weights(network, engine.unused)
    if not any(name.startswith("policy.") for name in trained):
        raise UsageError("Only weights that text does not reach are trainable. Unfreeze or adapt the language model.")
    engine.world.broadcast_(list(trained.values()))
    if not engine.shards_weights:
        engine.place_frozen(network)  # so that it is probed on the device that it will run on
    with keeping_the_trial(network):
        probe_training(network, longest)
        probe_sight(network)
        probe_decoding(network)
    if pictures:
        engine.unused = unused_weights(network)  # with those that pictures do not reach either
    return network


def _give_sight(network: Network, pictures: PictureEncoder, is_certain: bool) -> None:
    try:
        viewer = viewer_of(pictures.processor, pictures.slot, pictures.placeholders, is_certain)
    except Exception as error:
        network.policy.refusal = f"{type(pictures.processor).__name__} fails on a trial picture: {error!s:.200}"
        if is_certain:
            raise UsageError(network.policy.refusal) from error
        return
    viewer = dataclasses.replace(viewer, is_in_case=pictures.is_in_case)
    give_sight(network.policy, viewer, "model")
    if network.critic and tower_names(network.critic.model):
        give_sight(network.critic, viewer, "value model")
    elif network.critic and is_certain:
        log.warning("value_model has no vision tower, so it values a row by its words. Leave it out to see pictures.")


def named_type(args: TrainerConfig) -> str | None:
    """The type of the weights, if the user has named one."""
    options: dict[str, Any] = args.model_init_kwargs or {}  # type: ignore[assignment]
    dtype = options.get("dtype") or options.get("torch_dtype")
    return dtype and str(dtype).removeprefix("torch.")


def reward_type(args: TrainerConfig, device: torch.device) -> torch.dtype | None:
    """Of the products of a reward model that is loaded here. Never fp16, whose range it may not have been made for."""
    is_bf16 = compute_type(args, device) == torch.bfloat16 and named_type(args) != "float32"
    return torch.bfloat16 if is_bf16 else None


def set_quantised_types(args: TrainerConfig, network: Network, is_own: bool, is_policy: bool = False) -> None:
    """To the run's, where the user has named none. is_own: the model was loaded here, and is not the user's."""
    model = network.policy.model
    if network.autocast is None or not getattr(model, "is_quantized", False) or named_type(args) == "float32":
        return
    if is_own:
        if is_policy and four_bit_layers_in_fp32(model):  # bitsandbytes' default cannot be told from a choice
            log.warning(
                f"4-bit layers compute in {network.autocast}, not in their bnb_4bit_compute_dtype, float32, which is "
                'slow. To keep it, set model_init_kwargs={"dtype": "float32"}, or --dtype float32.'
            )
        compute_in(model, network.autocast, casts_weights=named_type(args) is None)
    elif four_bit_layers_in_fp32(model):
        log.warning(f"4-bit layers are slow in float32. Load the model with bnb_4bit_compute_dtype={network.autocast}.")


def place_reference(
    args: TrainerConfig, given: Arguments, engine: Engine, reference: Network, policy: Network
) -> Types:
    """It holds in half precision what a pass would cast anyway. Returns those weights."""
    is_users = given.ref_model is not None and not is_name(given.ref_model)
    spared = set(engine.unused)
    if args.sync_ref_model:  # a small share of the policy would be rounded away
        spared |= set(trained_weights(policy))
    if not engine.shards_weights:
        of_the_policy = set(policy.parameters())
        spared |= {name for name, weight in reference.named_parameters() if weight in of_the_policy}
    in_fp32 = {name for name, weight in reference.named_parameters() if weight.dtype == torch.float32}
    types = {
        name: dtype for name, dtype in engine.types_in_use(reference).items() if name in in_fp32 and name not in spared
    }
    if is_users or not (types and reference.autocast):
        engine.place_frozen(reference)
        return {}
    engine.place_frozen(reference, types)
    if not engine.shards_weights:  # or else only the network as a whole can be called
        widen_when_called(reference, types)
    return types


def widen_to_sync(engine: Engine, reference: Network, narrowed: Types, masters: dict[str, torch.Tensor]) -> None:
    """For a `sync_ref_model` that is set once the reference has been placed.

    FSDP2 has fixed the type of a sharded weight, so such a one gets a copy in fp32 among the `masters`.
    """
    followed = narrowed.keys() & engine.trained.keys()
    if engine.shards_weights:
        masters |= {name: reference.get_parameter(name).detach().float() for name in followed - masters.keys()}
    else:
        recast(reference, dict.fromkeys(followed, torch.float32))


def _policy(given: Arguments, loader: Loader, pictures: PictureEncoder | None) -> Any:
    model: Any = loader.causal(given.model, given.peft_config)
    # A seed must keep giving an adapter the same start, and a tower's layers draw before the decoder's. So a tower is
    # adapted just where peft is handed it by `AutoModelForCausalLM` or by the user.
    is_causal = MODEL_FOR_CAUSAL_LM_MAPPING.get(type(unwrapped(model).config), None) is type(model)
    is_for_pictures = pictures is not None and not pictures.is_in_case
    sees = pictures is not None
    return adapted(model, given.peft_config, is_name(given.model) and not (is_causal or is_for_pictures), sees)


def _warn_of_slow_bf16(network: Network, device: torch.device) -> None:
    is_bf16 = torch.bfloat16 in (network.autocast, *(weight.dtype for weight in network.parameters()))
    if is_bf16 and device.type == "cpu" and not has_instructions_for(torch.bfloat16):
        log.warning("This CPU has no bf16 instructions, so bf16 will be slow. Use bf16=False and float32 weights.")


def compute_type(args: TrainerConfig, device: torch.device) -> torch.dtype | None:
    if args.fp16:
        return torch.float16
    if args.bf16 is not None:
        return torch.bfloat16 if args.bf16 else None
    launched = os.environ.get("ACCELERATE_MIXED_PRECISION")
    if launched == "fp16":
        return torch.float16
    has_bf16 = device.type == "cuda" and torch.cuda.is_bf16_supported(False)
    return torch.bfloat16 if launched == "bf16" or has_bf16 else None
