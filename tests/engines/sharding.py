"""What each process of a launch finds out about precision and memory. `test_engines.py` judges it."""

import ctypes
import gc
import os
import re
import sys
import threading
from contextlib import ExitStack, contextmanager
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist
from peft import LoraConfig

from covey import UsageError
from covey.models.backbone import layers_of
from covey.parallel import shards
from tests import held, tiny

RANK = int(os.environ.get("RANK", 0))
WIDE = {"hidden_size": 128, "intermediate_size": 160, "head_dim": 16, "initializer_range": 0.05}
LARGE = {"hidden_size": 512, "intermediate_size": 1536, "head_dim": 128, "num_hidden_layers": 12}


def saved_once(folder, build):
    if RANK == 0:
        held.named(folder, build())
    dist.barrier()
    return str(folder)


def same_completions(prompts, trainer):
    """So that rounding cannot change what is learnt from."""
    ids = [trainer.processing_class(prompt)["input_ids"] for prompt in prompts]
    completions = [[4 + (len(prompt) + place % 4 * step) % 8 for step in range(6)] for place, prompt in enumerate(ids)]
    return {"prompt_ids": ids, "completion_ids": completions, "logprobs": None}


def mixed_precision_trainer(folder, **more):
    options = {"bf16": True, "beta": 0.1, "prompts_per_step": 2, "max_steps": 1, "rollout_func": same_completions}
    return tiny.sgd_trainer("grpo", folder, **options | more)


def mixed_precision(folder):
    trainer = mixed_precision_trainer(folder)
    engine = trainer._run.engine
    read_as = set()
    for network in (engine.network, trainer._run.reference.network):
        product = layers_of(network)[0].self_attn.o_proj
        product.register_forward_hook(lambda module, *_: read_as.add(str(module.weight.dtype)))
    reduced_as = set()

    def noting(own):
        def reduce(*args, **keywords):
            reduced_as.update(str(x.dtype) for x in (*args, *keywords.values()) if isinstance(x, torch.Tensor))
            return own(*args, **keywords)

        return reduce

    with ExitStack() as stack:
        for name in filter(lambda name: hasattr(dist, name), ("reduce_scatter_tensor", "reduce_scatter_single")):
            stack.enter_context(mock.patch.object(dist, name, noting(getattr(dist, name))))
        trainer.train()
    trainer.save_model()
    with engine.whole() as whole:
        sampling = sum(weight.nbytes for weight in whole.parameters()) / tiny.model().num_parameters()
    (uncast := mixed_precision_trainer(folder / "uncast", sync_ref_model=True)).train()
    kl = [each.state.log_history[0]["kl"] for each in (trainer, uncast)]
    assert_sync_can_be_set_later(mixed_precision_trainer(folder / "later", max_steps=2))
    return {"kl": kl, "read as": sorted(read_as), "reduced as": sorted(reduced_as), "bytes a weight": sampling}


def assert_sync_can_be_set_later(trainer):
    """With moves that bf16 would round away, and an edit between them."""
    run = trainer._run
    expected = {name: shards.full(x).float().clone() for name, x in run.reference.network.named_parameters()}
    trainer.args.sync_ref_model = True
    trainer.args.ref_model_sync_steps = 1
    for share in (1e-2, 2e-2):
        trainer.args.ref_model_mixup_alpha = share
        trainer.update(trainer.sample())
        expected = {name: x.lerp(shards.full(run.engine.trained[name]), share) for name, x in expected.items()}
    stored = run.reference.state()
    for name, weight in run.reference.network.named_parameters():
        assert shards.full(weight).equal(expected[name].to(weight.dtype))
        assert not run.world.is_main or stored[f"reference/{name}"].equal(expected[name])


def in_half():
    """But for the last norm, so that one unit has two types."""
    model = tiny.model()
    for weight in set(model.parameters()) - {model.model.norm.weight}:
        weight.data = weight.data.bfloat16()
    return model


def half_weights(folder):
    model = in_half()
    frequencies = model.model.rotary_emb.inv_freq.clone()
    trainer = tiny.sgd_trainer("ppo", folder, model=model, bf16=True, prompts_per_step=2, max_steps=1, num_ppo_epochs=1)
    trainer.train()
    head = shards.full(trainer._run.engine.network.value_head.weight)
    return {
        "rotary is exact": model.model.rotary_emb.inv_freq.equal(frequencies),
        "head type": str(head.dtype),
        "head learnt": bool(head.any()),
    }


def formula(folder):
    model = saved_once(folder / "model", lambda: tiny.model(**WIDE))
    scorer = saved_once(folder / "scorer", lambda: tiny.classifier(**WIDE))
    common = {"model": model, "bf16": True, "beta": 0.1, "max_steps": 1, "prompts_per_step": 2}
    cases = {
        "ppo": {"reward_model": scorer, "value_model": scorer, "num_ppo_epochs": 1},
        "grpo": {"peft_config": LoraConfig(target_modules="all-linear"), "model_init_kwargs": {"dtype": "bfloat16"}},
    }
    found = {}
    for kind, options in cases.items():
        (trainer := tiny.trainer(kind, folder / kind, **common | options)).train()
        found[kind] = {"real": held.real(trainer), "predicted": held.predicted(trainer)}
    return found


def refusal(folder):
    said = []
    for options in ({"optim": "adamw_8bit"}, {"model": in_half(), "bf16": False}):
        try:
            tiny.trainer("grpo", folder, **options)
        except UsageError as error:
            said.append(str(error))
    return said


def crowded_trainer(folder, **options):
    return tiny.sgd_trainer("grpo", folder, prompts_per_step=3, max_steps=4, **options)


def crowded(folder):
    """On one process, the count finds no room at the second rollout, and the allocation fails at the third."""
    trainer = crowded_trainer(folder)
    run = trainer._run
    gatherer = run.engine.gatherer
    needed = gatherer.bytes + max(gatherer.bytes_in_transit, run.sampler.fallback.room)
    gathered_at = set()
    gatherer.shell.register_forward_pre_hook(lambda *_: gathered_at.add(run.step))
    in_transit = gatherer.bytes_in_transit

    def fits(beside):
        gatherer.bytes_in_transit = in_transit
        answer = type(gatherer).fits(gatherer, beside)
        gatherer.bytes_in_transit = 1 << 60 if (RANK, run.step) == (1, 2) else in_transit
        return answer

    gatherer.fits = fits
    with mock.patch.object(shards, "free_bytes", lambda _: needed - ((RANK, run.step) == (1, 1))):
        trainer.train()
    trainer.save_model()
    return sorted(gathered_at)


def private_bytes():
    return 1024 * int(re.search(r"RssAnon:\s*(\d+)", Path("/proc/self/status").read_text())[1])


@contextmanager
def private_memory():
    """Gives a function for the most that this process has added since the block began."""
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    seen = [private_bytes()]
    over = threading.Event()

    def watch():
        while not over.wait(0.002):
            seen.append(private_bytes())

    threading.Thread(target=watch).start()
    try:
        yield lambda: max(*seen, private_bytes()) - seen[0]
    finally:
        over.set()


def loading(folder):
    """Peaks, in models. The policy, the critic and the reference are all loaded and probed before any is sharded."""
    model = saved_once(folder / "model", lambda: tiny.model(**LARGE))
    size = 2 * (folder / "model/model.safetensors").stat().st_size
    found = {}
    own_shard = shards.shard

    def shard(*args, **keywords):
        found.setdefault("before sharding", peak() / size)
        own_shard(*args, **keywords)

    with ExitStack() as stack:
        for engine in ("fsdp", "zero"):
            stack.enter_context(mock.patch(f"covey.parallel.{engine}.shard", shard))
        if deepspeed := sys.modules.get("deepspeed"):
            own_initialize = deepspeed.initialize

            def initialize(model, **keywords):
                found["whole weights handed to DeepSpeed"] = sum(weight.numel() for weight in model.parameters())
                found["all but DeepSpeed's own"] = peak() / size
                return own_initialize(model=model, **keywords)

            stack.enter_context(mock.patch.object(deepspeed, "initialize", initialize))
        peak = stack.enter_context(private_memory())
        tiny.trainer("ppo", folder / "run", model=model, ref_model=model, value_model=model, reward_model=model)
        return found | {"in all": peak() / size}


def findings(folder, engine):
    """One entry for each process."""
    checks = [mixed_precision, half_weights, formula, *([crowded, loading] if engine.shards_weights else [])]
    checks += [refusal] if engine.name == "FSDP2" else []
    found = [None] * dist.get_world_size()
    dist.all_gather_object(found, {check.__name__: check(folder / check.__name__) for check in checks})
    return found
