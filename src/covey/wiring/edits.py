"""Which options and arguments can change once a trainer is built, and when."""

from collections.abc import Collection
from typing import Any

from covey.arguments import Arguments
from covey.config.common import TrainerConfig
from covey.config.plan import BATCH_OPTIONS, LENGTH_OPTIONS
from covey.digests import Identity
from covey.errors import UsageError
from covey.parallel.engine import Engine, trained_weights
from covey.run.run import Run
from covey.wiring import vllm

WEIGHTS = "the weights that train"

OF_THE_PLAN = {*BATCH_OPTIONS, "num_generations", "num_iterations", "num_mini_batches"}
AFTER_THE_ROLLOUT = {*OF_THE_PLAN, "temperature"}  # which was cut and measured under them
OF_THE_PROMPTS = {
    *("prompt_column", "as_chat", "system_prompt", "chat_template_kwargs", "max_prompt_length", "overlong_prompts"),
    *("shuffle_dataset", "data_seed", "train_dataset", "eval_dataset", "tokenizer"),
    *("tools", "environment", "environment_factory", "agent", "rollout_func"),
}
OF_ROLLOUTS_AHEAD = {*OF_THE_PLAN, *OF_THE_PROMPTS, "rewards", "reward_tokenizers"}  # which are then sampled again
OF_A_NEW_OPTIMIZER = {"optim", "optimizer", WEIGHTS}
OF_THE_OPTIMIZER = {"learning_rate", "adam_beta1", "adam_beta2", "adam_epsilon", "weight_decay"}
OF_THE_SCHEDULE = {"lr_scheduler_type", "lr_scheduler_kwargs", "warmup_steps"}
OF_THE_LENGTH = {
    *(*LENGTH_OPTIONS, "logging_steps", "eval_steps", "save_steps", "scheduler"),
    *(OF_THE_PLAN | OF_THE_PROMPTS | OF_A_NEW_OPTIMIZER | OF_THE_OPTIMIZER | OF_THE_SCHEDULE),
}

USED_IN_LOADING = {
    *("seed", "sft_model_path", "reward_model_path", "value_model_path", "model_init_kwargs", "trust_remote_code"),
    *("processor_kwargs", "hide_image_column"),
    *("use_cpu", "bf16", "fp16", "tf32", "full_determinism", "ddp_backend", "ddp_timeout", "fsdp", "deepspeed"),
    *("teacher_model_name_or_path", "teacher_model_revision", "teacher_model_init_kwargs"),
    *("use_vllm", "vllm_mode", "vllm_max_model_length", *vllm.OF_THE_ENGINE, *vllm.OF_THE_SERVER),
}
_USED_IN_OPENING = {"output_dir", "report_to", "logging_dir"}


def weights_that_train(engine: Engine) -> dict[str, Any]:
    """For telling whether they have changed. An engine that shards swaps the tensors itself."""
    weights = trained_weights(engine.network).items()
    return {name: None if engine.in_lockstep else (Identity(x), x.shape, x.dtype) for name, x in weights}


def refuse_what_cannot_change(run: Run, args: TrainerConfig, given: Arguments, changed: Collection[str]) -> None:
    """args, given: as they would be."""
    engine = run.engine
    optimizer = given.optimizer if OF_A_NEW_OPTIMIZER & set(changed) else engine.optimizer
    anew = "Set it before the trainer is built."
    rules = [
        (USED_IN_LOADING, True, f"the models were loaded with it. {anew}"),
        ({"beta"}, args._kl_weight and not run.reference, "at 0 there is no reference. Start above 0, however little."),
        (_USED_IN_OPENING, run.open_folder, "the run is open. Set it before train()."),
        (OF_A_NEW_OPTIMIZER | {"scheduler"}, run.step, "a step has been taken. Build a new trainer on its model."),
        (OF_A_NEW_OPTIMIZER, engine.in_lockstep, f"{engine.name} has sharded the weights. {anew}"),
        (
            OF_THE_OPTIMIZER - {"learning_rate"} | {"max_grad_norm"},
            engine.layout.startswith("ZeRO"),
            f"DeepSpeed has taken it over. {anew}",
        ),
        (
            OF_THE_OPTIMIZER | {"optim", WEIGHTS},
            given.optimizer is not None and "optimizer" not in changed,
            "the optimizer is your own. Change that, or assign another to trainer.optimizer.",
        ),
        (OF_THE_SCHEDULE, given.scheduler is not None, "the scheduler is your own. Change that."),
        (
            OF_A_NEW_OPTIMIZER | {"scheduler"},
            given.scheduler is not None and getattr(given.scheduler, "optimizer", optimizer) is not optimizer,
            "the scheduler belongs to another optimizer. Assign trainer.optimizer and trainer.lr_scheduler as a pair.",
        ),
    ]
    for names, applies, why in rules:
        if applies and (found := sorted(names & set(changed))):
            raise UsageError(f"{', '.join(found)} cannot change now, as {why}")
