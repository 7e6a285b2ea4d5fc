"""Names on the Hub, weights that stay mapped, and settings of the process that loading and the probes must bear."""

import collections
import functools
import shutil
import signal
import tempfile
from unittest import mock

import huggingface_hub
import pytest
import torch
import transformers
from peft import LoraConfig, get_peft_model
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from covey.cli import policy
from covey.config.scripts import ModelConfig
from covey.errors import UsageError
from covey.models import mapping
from covey.models.adapters import adapter_folder
from covey.models.loading import Loader
from covey.models.probe import mismatch
from covey.parallel.shards import loading_for_shards
from covey.rewards import _classifier
from tests import held, tiny

WIDE = {"hidden_size": 128, "intermediate_size": 160}


@pytest.fixture
def on_the_hub(tmp_path, monkeypatch):
    """Puts a folder into the Hub's cache, as a download would. Nothing goes to the network."""
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub"))

    def put(folder, name, revision="main"):
        repository = tmp_path / "hub" / f"models--{name.replace('/', '--')}"
        shutil.copytree(folder, repository / "snapshots" / ("a" * 40))
        (repository / "refs").mkdir()
        (repository / "refs" / revision).write_text("a" * 40)
        return name

    return put


def saved_adapter(folder, base, base_name, **options):
    base.name_or_path = base_name
    model = get_peft_model(base, LoraConfig(init_lora_weights=False, **options))
    model.save_pretrained(folder, save_embedding_layers=False)
    return model


def test_an_adapter_loads_under_its_name_on_the_hub(on_the_hub, tmp_path):
    base = on_the_hub(tiny.saved(tmp_path / "base"), "me/base")
    expected = saved_adapter(tmp_path / "adapter", tiny.model(), base)
    name = on_the_hub(tmp_path / "adapter", "me/adapter", revision="v2")  # which its base lacks
    trainer = tiny.trainer(model=name, processing_class=None, model_init_kwargs={"revision": "v2"})
    torch.testing.assert_close(tiny.weights(trainer.model), tiny.weights(expected), atol=0, rtol=0)
    assert all(weight.requires_grad == ("lora" in key) for key, weight in trainer.model.named_parameters())
    flags = ModelConfig(model_name_or_path=name, model_revision="v2", load_in_4bit=True)
    assert policy.adapter_folder(flags, trainer.args).endswith("a" * 40)


def test_so_does_the_adapter_of_a_reward_model(on_the_hub, tmp_path):
    base = on_the_hub(tiny.saved(tmp_path / "base"), "me/base")
    expected = saved_adapter(tmp_path / "adapter", tiny.classifier(seed=0), base, task_type="SEQ_CLS")
    loaded = Loader().classifier(on_the_hub(tmp_path / "adapter", "me/judge"), "reward model")
    adapter = {name: weight for name, weight in tiny.weights(expected).items() if "default" in name}
    torch.testing.assert_close({name: tiny.weights(loaded)[name] for name in adapter}, adapter, atol=0, rtol=0)


def test_an_adapter_on_the_hub_with_no_safetensors_is_refused(on_the_hub, tmp_path):
    saved_adapter(tmp_path / "adapter", tiny.classifier(seed=0), "me/base", task_type="SEQ_CLS")
    (tmp_path / "adapter/adapter_model.safetensors").rename(tmp_path / "adapter/adapter_model.bin")
    with pytest.raises(UsageError, match="must be in safetensors"):
        adapter_folder(on_the_hub(tmp_path / "adapter", "me/pickled"), {})


def test_every_process_gets_the_weights_whatever_accelerates_flag_says(tmp_path, monkeypatch):
    """As the second process of a launch."""
    for name in ("ACCELERATE_USE_FSDP", "FSDP_CPU_RAM_EFFICIENT_LOADING", "LOCAL_RANK"):
        monkeypatch.setenv(name, "1")
    folder = tiny.saved(tmp_path)
    judges = tiny.saved(tmp_path / "judge", tiny.classifier())
    with (
        mock.patch("torch.distributed.is_initialized", lambda: True),
        mock.patch("torch.distributed.get_rank", lambda *_: 1),
        mock.patch("torch.distributed.get_world_size", lambda *_: 2),
    ):
        model = Loader().causal(folder)
        critic = Loader().classifier(folder, "value model")
        judge, _ = _classifier._load(judges)
        assert transformers.modeling_utils.is_fsdp_enabled()
    torch.testing.assert_close(tiny.weights(judge), tiny.weights(tiny.classifier()), atol=0, rtol=0)
    torch.testing.assert_close(tiny.weights(model), tiny.weights(tiny.model()), atol=0, rtol=0)
    assert critic.score.weight.any() and model.model.rotary_emb.inv_freq.all()


def is_mapped(weight):
    return not weight.untyped_storage().resizable()


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_weights_that_are_cast_or_joined_are_mapped_from_one_shared_copy(dtype, tmp_path):
    name = held.named(tmp_path / "model", tiny.model("mixtral", **WIDE))
    expected = Loader(options={"dtype": dtype}).causal(name)
    loader = Loader(options={"dtype": dtype}, holding=lambda: mapping.mapped_from(tmp_path / "shared"))
    first, second = loader.causal(name), loader.causal(name)
    large = [weight for weight in second.parameters() if weight.nbytes >= 1 << 16]
    assert len(large) == 4 and all(map(is_mapped, large))
    assert sum(path.stat().st_size for path in (tmp_path / "shared").iterdir()) == sum(w.nbytes for w in large)
    shutil.rmtree(tmp_path / "shared")
    for weight in first.parameters():
        weight.data.zero_()
    torch.testing.assert_close(tiny.weights(second), tiny.weights(expected), atol=0, rtol=0)


def test_a_weight_is_never_taken_from_a_file_of_other_values(tmp_path):
    loader = Loader(holding=lambda: mapping.mapped_from(tmp_path / "shared"))
    for seed in (0, 1):
        name = held.named(tmp_path / str(seed), tiny.model(seed=seed, **WIDE))
        torch.testing.assert_close(
            tiny.weights(loader.causal(name)), tiny.weights(Loader().causal(name)), atol=0, rtol=0
        )


def test_with_a_full_disk_the_weights_stay_in_memory(tmp_path, monkeypatch, said):
    name = held.named(tmp_path / "model", tiny.model(**WIDE))
    monkeypatch.setattr(shutil, "disk_usage", lambda _: collections.namedtuple("Usage", "free")(0))
    model = Loader(holding=lambda: mapping.mapped_from(tmp_path / "shared")).causal(name)
    assert not any(map(is_mapped, model.parameters())) and said.text.count("Set TMPDIR") >= 1


def test_the_probes_do_without_flash_attention(monkeypatch):
    def needs_a_gpu(*_, **__):
        raise RuntimeError("FlashAttention only supports fp16 and bf16 on CUDA")

    monkeypatch.setitem(ALL_ATTENTION_FUNCTIONS, "flash_attention_2", needs_a_gpu)
    models = [tiny.model(), tiny.model(seed=2), tiny.classifier()]
    for model in models:
        model.config._attn_implementation_internal = "flash_attention_2"
    trainer = tiny.trainer("ppo", **dict(zip(("model", "ref_model", "value_model"), models, strict=True)))
    run = trainer._run
    assert not any(each.lacks for each in (*run.engine.network.backbones, run.reference.network.policy))
    assert {model.config._attn_implementation for model in models} == {"flash_attention_2"}


@pytest.mark.parametrize(("tf32", "precision"), [(None, "tf32"), (False, "ieee"), (True, "tf32")])
def test_tf32_is_read_and_set_as_transformers_sets_it(tf32, precision, request):
    products = torch.backends.cuda.matmul
    request.addfinalizer(functools.partial(setattr, products, "fp32_precision", products.fp32_precision))
    products.fp32_precision = "ieee" if tf32 else "tf32"
    policy = tiny.trainer(tf32=tf32)._run.engine.network.policy
    assert not policy.lacks and products.fp32_precision == precision
    assert (mismatch(policy, torch.zeros(1), torch.full((1,), 0.01)) is None) == (precision == "tf32")


@pytest.mark.parametrize("asked", [{}, {"use_kernels": True}])
def test_the_hubs_kernels_are_fetched_only_if_asked_for(asked, tmp_path, monkeypatch):
    wanted = []
    monkeypatch.setattr(transformers.PreTrainedModel, "set_use_kernels", lambda _, on, *rest: wanted.append(on))
    Loader(options=asked).causal(tiny.saved(tmp_path))
    assert wanted == [bool(asked)]


def test_a_model_that_comes_with_the_hubs_kernels_gets_those_for_training(monkeypatch):
    model, modes = tiny.model(), []
    model._use_kernels = True
    monkeypatch.setattr(model, "set_use_kernels", lambda *_, **__: modes.append(model.training))
    Loader().causal(model)
    assert modes == [True] and not any(part.training for part in model.modules())


def test_under_accelerates_flag_all_of_each_passed_model_comes_from_the_first_process(monkeypatch):
    monkeypatch.setenv("FSDP_CPU_RAM_EFFICIENT_LOADING", "true")
    sent = set()
    monkeypatch.setattr("covey.parallel.world.World.broadcast_", lambda _, tensors: sent.update(tensors))
    models = {"model": tiny.model(), "ref_model": tiny.model(), "value_model": tiny.classifier()}
    models["reward_funcs"] = tiny.classifier()
    tiny.trainer("ppo", beta=0.1, **models)
    for role, model in models.items():
        assert {*model.parameters(), *model.buffers()} <= sent, role


@pytest.mark.parametrize("is_terminated", [False, True])
def test_a_load_that_is_cut_short_leaves_no_files(is_terminated, tmp_path, monkeypatch):
    def end(_):
        left.append(list(tmp_path.iterdir()))
        raise RuntimeError("ended")

    left = []
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.setattr(signal, "raise_signal", end)
    world = mock.Mock(on_main=lambda work: work(), max=mock.Mock(side_effect=RuntimeError("ended")))
    with pytest.raises(RuntimeError, match="ended"), loading_for_shards(world):
        torch.nn.Linear(256, 256)
        assert list(tmp_path.iterdir())
        if is_terminated:
            signal.getsignal(signal.SIGTERM)(signal.SIGTERM, None)
    assert left == [[]] * is_terminated and not list(tmp_path.iterdir())
    assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
