"""One rollout of TRL 1.9's PPO, which needs its own install. No row ends early: where one does, Covey departs."""

import json
import sys
from pathlib import Path

import datasets
import torch
from safetensors.torch import save_file

from tests import tiny

SETTINGS = tiny.SGD | {
    "per_device_train_batch_size": 8,
    "response_length": 5,
    "num_ppo_epochs": 3,
    "cliprange_value": 0.02,
    "bf16": False,
}
CASES = {"plain": {}, "whitened": {"whiten_rewards": True, "kl_estimator": "k3", "gamma": 0.9}}


def models():
    policy = tiny.model("phi")
    policy.lm_head.bias.data[tiny.EOS] = -30
    scorers = {name: tiny.classifier(seed=seed) for seed, name in enumerate(("reward_model", "value_model"))}
    return {"model": policy, "ref_model": tiny.nudged(policy), **scorers}


def main(folder):
    from trl.experimental.ppo import PPOConfig, PPOTrainer, ppo_trainer

    generate, whiten, found = ppo_trainer.batch_generation, ppo_trainer.masked_whiten, {}

    def generating(model, queries, *args):
        rows, logits = generate(model, queries, *args)
        found.update(
            prompts=[[i for i in row if i] for row in queries.tolist()],
            completions=rows[:, queries.shape[1] :].tolist(),
        )
        return rows, logits

    def whitening(*args, **kwargs):
        found["advantages"] = (out := whiten(*args, **kwargs)).tolist()
        return out

    ppo_trainer.batch_generation, ppo_trainer.masked_whiten = generating, whitening
    for case, options in CASES.items():
        given, words = models(), tiny.tokenizer()
        words.padding_side = "left"
        rows = datasets.Dataset.from_dict({"input_ids": words([*tiny.PROMPTS, "bad"])["input_ids"]})
        quiet = {"num_sample_generations": 0, "save_strategy": "no", "use_cpu": True, "gradient_checkpointing": False}
        args = PPOConfig(str(folder / case), total_episodes=8, **quiet, **SETTINGS, **options)
        trainer = PPOTrainer(args=args, processing_class=words, train_dataset=rows, eval_dataset=rows, **given)
        trainer.train()
        (folder / f"{case}.json").write_text(json.dumps(found | {"metrics": trainer.state.log_history[0]}))
        for name in ("model", "value_model"):
            save_file(tiny.weights(given[name]), folder / f"{case}-{name}.safetensors")


if __name__ == "__main__":
    torch.manual_seed(0)
    main(Path(sys.argv[1]))
