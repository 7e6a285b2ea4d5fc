"""Tiny models, a tokenizer and trainers, all built here: no test downloads anything."""

import copy
import functools
import string
import tempfile
import types

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, processors
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForSequenceClassification

import covey
from covey.functional._tile import LogitTransform
from covey.models.network import Network

EOS, BOS = 0, 1
SPECIAL = ["<eos>", "<bos>", "<user>", "<assistant>"]
TEMPLATE = (
    "{% for m in messages %}{{ '<assistant>' if m.role == 'assistant' else '<user>' }}{{ m.content }}<eos>{% endfor %}"
    "{% if add_generation_prompt %}<assistant>{% endif %}"
)
PROMPTS = ["ab", "cabbage", "d", "beef cafe", "fed", "a bad egg", "gag"]


def tokenizer(letters="abcdefg ", bos=False):
    vocabulary = {token: i for i, token in enumerate([*SPECIAL, *letters])}
    core = Tokenizer(models.BPE(vocabulary, []))
    core.decoder = decoders.Fuse()
    if bos:
        core.post_processor = processors.TemplateProcessing(single="<bos> $A", special_tokens=[("<bos>", BOS)])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core,
        eos_token="<eos>",
        bos_token="<bos>",
        pad_token="<eos>",
        extra_special_tokens=SPECIAL[2:],
        chat_template=TEMPLATE,
    )


def text_tokenizer():
    return tokenizer(string.printable)


_SIZES = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "max_position_embeddings": 128}
_LLAMA = _SIZES | {"intermediate_size": 48, "num_key_value_heads": 2, "head_dim": 8}
_MIXED = {"sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"]}
FAST = {
    "llama": _LLAMA,
    "mistral": _LLAMA | {"sliding_window": 4},
    "qwen2": _LLAMA | _MIXED | {"use_sliding_window": True},
    "qwen3": _LLAMA,
    "gemma2": _LLAMA
    | _MIXED
    | {"attn_logit_softcapping": 0.5, "final_logit_softcapping": 2.0, "query_pre_attn_scalar": 8},
    "gemma3_text": _LLAMA | _MIXED,
    "granite": _LLAMA | {"logits_scaling": 2.0, "attention_multiplier": 0.2, "embedding_multiplier": 3.0},
    "phi3": _LLAMA | {"sliding_window": 6},
    "phi": _LLAMA,  # its head has a bias
    "gpt2": _SIZES,
    "gpt_neox": _SIZES | {"intermediate_size": 48},
    "mixtral": _LLAMA | {"num_local_experts": 4, "num_experts_per_tok": 2},
    "qwen3_moe": _LLAMA | {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16},
}
PLAIN = {
    "bloom": {"hidden_size": 32, "n_layer": 2, "n_head": 4},
    "mamba": {"hidden_size": 32, "num_hidden_layers": 2, "state_size": 4},  # it does decode on pages
}


def config(family="llama", **options):
    common = {
        "vocab_size": 12,
        "eos_token_id": EOS,
        "bos_token_id": BOS,
        "pad_token_id": None,
        "initializer_range": 0.15,
    }
    return AutoConfig.for_model(family, **copy.deepcopy(common | (FAST | PLAIN)[family] | options))


def model(family="llama", seed=0, **options):
    torch.manual_seed(seed)
    built = AutoModelForCausalLM.from_config(config(family, **options), attn_implementation="eager").eval()
    with torch.no_grad():
        for name, p in built.named_parameters():
            if name.endswith("bias"):
                p.normal_(std=0.1)
    return built


def network(model):
    """With no trial, so the cap on its logits, which a trial would measure, is taken from its config."""
    built = Network(model)
    built.policy.after_head = LogitTransform(softcap=getattr(model.config, "final_logit_softcapping", None))
    return built


def classifier(family="llama", seed=1, **options):
    torch.manual_seed(seed)
    return AutoModelForSequenceClassification.from_config(config(family, **{"num_labels": 1} | options)).eval()


def nudged(original, size=0.03, seed=5):
    other, generator = copy.deepcopy(original), torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for p in other.parameters():
            p += size * torch.randn(p.shape, generator=generator)
    return other


def saved(folder, built=None, words=None):
    (built or model()).save_pretrained(folder)
    (words or tokenizer()).save_pretrained(folder)
    return str(folder)


def count_a(completion_ids, **_):
    """Teachable, and rarely tied."""
    return [ids.count(4) + 0.01 * sum(ids) for ids in completion_ids]


def rows(prompts=PROMPTS):
    return [{"prompt": prompt} for prompt in prompts]


_SCRATCH = tempfile.TemporaryDirectory()


def trainer(kind="grpo", folder=None, **options):
    """Config fields and trainer keywords, mixed."""
    folder = folder or tempfile.mkdtemp(dir=_SCRATCH.name)
    names = ("model", "reward_funcs", "train_dataset", "eval_dataset", "processing_class", "reward_processing_classes")
    names += ("callbacks", "optimizers", "peft_config", "reward_model", "ref_model", "value_model", "tools")
    names += ("environment", "environment_factory", "agent", "rollout_func", "advantage_estimator", "objective")
    given = {name: options.pop(name) for name in (*names, "teacher_model") if name in options}
    given = {"reward_funcs": count_a, "train_dataset": rows(), "processing_class": tokenizer()} | given
    given["model"] = given["model"] if "model" in given else model()
    defaults = {"num_generations": 4, "per_device_train_batch_size": 12, "max_completion_length": 9, "max_steps": 2}
    defaults |= {"output_dir": str(folder), "disable_tqdm": True, "save_strategy": "no", "logging_steps": 1}
    defaults |= {"learning_rate": 1e-3, "use_cpu": True}
    name = kind.capitalize() if kind == "distillation" else kind.upper()
    return getattr(covey, f"{name}Trainer")(args=getattr(covey, f"{name}Config")(**defaults | options), **given)


SGD = {"optim": "sgd", "learning_rate": 0.05, "lr_scheduler_type": "constant", "max_grad_norm": 0}
sgd_trainer = functools.partial(trainer, **SGD)


def teacher(family="llama", **options):
    return model(family, **{"seed": 7, "hidden_size": 48, "initializer_range": 0.25} | options)


def distiller(folder=None, **options):
    """With SGD, and no reward unless it is given one."""
    if "teacher_model" not in options:
        options["teacher_model"] = teacher()
    defaults = {"reward_funcs": None, "num_generations": 1, "per_device_train_batch_size": 7}
    return sgd_trainer("distillation", folder, **defaults | options)


def weights(module):
    return {name: p.detach().clone() for name, p in module.named_parameters()}


def timeless(history):
    clocks = ("time/", "step_time", "elapsed", "eps", "tokens_per_second", "train_runtime", "train_s")
    return [{name: value for name, value in line.items() if not name.startswith(clocks)} for line in history]


def watched_update(trainer, rollouts):
    """Updates on the rollouts. Returns the minibatches that the learner was given, and the metrics."""
    learner, seen = trainer._run.learner, []
    trainer._run.learner = types.SimpleNamespace(
        passes=learner.passes,
        balance=learner.balance,
        step=lambda minibatch: seen.append(minibatch) or learner.step(minibatch),
    )
    metrics = trainer.update(rollouts)
    trainer._run.learner = learner
    return seen, metrics


def on(event, function):
    """A callback that gives the function all that it is given, by name."""

    def method(self, args, state, control, **others):
        function(args=args, state=state, control=control, **others)

    return type(event, (transformers.TrainerCallback,), {event: method})()
