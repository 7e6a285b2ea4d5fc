"""What holds for linear layers under autocast on either device. tests/cpu and tests/gpu each run it."""

import copy
import functools

import pytest
import torch
from peft import LoraConfig, inject_adapter_in_model
from torch import nn
from torch.utils.checkpoint import checkpoint

from covey.models.half_linears import half_linears
from tests.block_checks import BF16, FP32, Operators


class Layers(nn.Module):
    """Two take the input, and the last takes their product."""

    def __init__(self):
        super().__init__()
        self.first, self.second, self.last = nn.Linear(32, 48), nn.Linear(32, 48, bias=False), nn.Linear(48, 32)

    def forward(self, x):
        return x + self.last(self.first(x).add_(1) * self.second(x))


def products(names):
    return sum("mm" in name or name == "linear" for name in names)


class LinearChecks:
    """A subclass gives its `device`."""

    device: torch.device

    @pytest.fixture(autouse=True)
    def inputs(self):
        torch.manual_seed(0)
        self.x, self.upstream = torch.randn(2, 1, 200, 32).to(self.device)

    def model(self, lora=None, dtype=FP32):
        model = Layers().to(dtype)
        if lora is not None:
            targets = ["first", "second", "last"]
            inject_adapter_in_model(LoraConfig(r=6, target_modules=targets, init_lora_weights=False, **lora), model)
            for weight in model.parameters():
                weight.data = weight.data.float() if weight.requires_grad else weight.data
        return model.to(self.device)

    def results(self, model, run=None, autocast=True):
        """The output and each gradient."""
        x = self.x.to(next(model.parameters()).dtype, copy=True).requires_grad_()
        torch.manual_seed(1)
        with torch.autocast(self.device.type, BF16, enabled=autocast, cache_enabled=False):
            out = (run or model)(x)
        trained = [weight for weight in model.parameters() if weight.requires_grad]
        return [out.detach(), *torch.autograd.grad(out, [x, *trained], self.upstream.to(out.dtype))]

    @pytest.mark.parametrize("lora", [None, {}, {"bias": "all"}])
    @pytest.mark.parametrize("dtype", [FP32, BF16])
    def test_each_result_is_as_close_to_exact_as_that_of_autocast(self, lora, dtype):
        model = self.model(lora, dtype)
        exact, plain = self.results(copy.deepcopy(model).double(), autocast=False), self.results(model)
        with half_linears(model):
            ours = self.results(model)
        for found, usual, right in zip(ours, plain, exact, strict=True):
            assert found.dtype == usual.dtype
            assert (found - right).norm() < 1.3 * (usual - right).norm() < 0.02 * right.norm()

    @pytest.mark.parametrize("lora", [None, {}])
    def test_a_second_pass_casts_only_its_input_and_a_changed_weight(self, lora):
        model = self.model(lora)

        def operators():
            with torch.no_grad(), torch.autocast(self.device.type, BF16), Operators([]) as seen:
                out = model(self.x.clone())
            return seen.names, out

        with half_linears(model, keeps_casts=True):
            _, first = operators()
            names, second = operators()
            assert names.count("_to_copy") == 1 and len(names) - products(names) == 5 and second.equal(first)
            with torch.no_grad():
                model.last.weight.mul_(2)
            names, changed = operators()
            assert names.count("_to_copy") == 2
        with half_linears(model):
            assert operators()[1].equal(changed)

    @pytest.mark.parametrize(("lora", "per_layer"), [(None, 1), ({}, 3)])
    def test_a_checkpoint_is_the_same_and_is_spared_the_last_product(self, lora, per_layer):
        model = self.model(lora)
        with half_linears(model):
            self.results(model)  # for the trials
            with Operators([]) as once:
                expected = self.results(model)
            with Operators([]) as twice:
                found = self.results(model, functools.partial(checkpoint, model, use_reentrant=False))
        torch.testing.assert_close(found, expected, rtol=0, atol=0)
        assert products(twice.names) - products(once.names) == 3 * per_layer - 1

    @pytest.mark.parametrize("case", ["dropout", "dora", "bias", "hook", "disabled", "two", "no autocast"])
    def test_any_other_lora_layer_does_what_it_does(self, case):
        options = {"dropout": {"lora_dropout": 0.5}, "dora": {"use_dora": True}, "bias": {"lora_bias": True}}
        model = self.model(options.get(case, {}))
        if case == "hook":
            model.last.lora_A.default.register_forward_hook(lambda _, __, out: -out)
        if case == "two":
            model.last.update_layer("other", 2, 8, config=LoraConfig(init_lora_weights=False))
            model.last.set_adapter(["default", "other"])

        def run():
            if case == "disabled":
                model.last.enable_adapters(False)
            found = self.results(model, autocast=case != "no autocast")
            model.last.enable_adapters(True)
            return found

        with half_linears(model):
            found = run()
        for ours, expected in zip(found, run(), strict=True):
            assert (ours - expected).norm() <= (0 if case == "no autocast" else 0.02) * expected.norm()
