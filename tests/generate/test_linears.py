"""The linear layers of sampling: LoRA folded in half precision, and what a GPU merges."""

import pytest
import torch
from peft import LoraConfig, get_peft_model

from covey.generate.linears import DecodingLinears, dithered
from covey.generate.merged import SharedProduct, flow_of, leading_to
from tests import tiny


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_dithering_gives_a_neighbour_and_keeps_a_number_that_fits(dtype):
    torch.manual_seed(0)
    matrix = torch.randn(50, 70)
    assert dithered(matrix.to(dtype).float(), dtype).equal(matrix.to(dtype))
    errors = (dithered(matrix.T, dtype).float() - matrix.T) / matrix.T.abs() / torch.finfo(dtype).eps
    assert errors.abs().max() < 1 and errors.mean().abs() < 0.02


@pytest.mark.parametrize("stored", [torch.bfloat16, torch.float32])
def test_an_adapter_too_small_for_the_weights_last_place_still_reaches_sampling(stored):
    model = tiny.model(hidden_size=512, head_dim=128, num_hidden_layers=1).bfloat16().to(stored)
    network = tiny.network(get_peft_model(model, LoraConfig(r=1, lora_alpha=1, target_modules=["q_proj"])))
    network.autocast = torch.bfloat16
    layer = model.model.layers[0].self_attn.q_proj
    with torch.no_grad():
        layer.weight.copy_(layer.weight.sign() * (1.1 + layer.weight.abs())).copy_(layer.weight.bfloat16())
        layer.lora_A.default.weight.fill_(1)
        layer.lora_B.default.weight.fill_(2**-11)  # a sixteenth of the last place
        assert (layer.weight + 2**-11).bfloat16().equal(layer.weight.bfloat16())
        with DecodingLinears(use_cpu_kernel=False).swapped_in(network):
            folded = network(lambda: layer(torch.eye(512))).T
    assert (folded.double() - layer.weight).mean().item() == pytest.approx(2**-11, rel=0.05)


@pytest.mark.parametrize(
    ("family", "siblings", "before_norms"),
    [
        ("llama", ["q_proj k_proj v_proj", "gate_proj up_proj"], "o_proj down_proj"),
        ("gpt2", [], ""),
        ("gemma2", ["q_proj k_proj v_proj", "gate_proj up_proj"], ""),
    ],
)
def test_a_trial_finds_the_layers_with_one_input_and_those_before_a_norm(family, siblings, before_norms):
    model = tiny.model(family)
    del model.base_model.get_submodule("h" if family == "gpt2" else "layers")[1]
    names = {module: name.rpartition(".")[2] for name, module in model.named_modules() if name.endswith("proj")}
    flow = flow_of(tiny.network(model), names)
    assert [" ".join(map(names.get, modules)) for modules in flow.siblings] == siblings
    assert " ".join(map(names.get, flow.norm_after)) == before_norms


def test_a_shared_product_is_computed_again_for_another_or_a_changed_input():
    product = SharedProduct(torch.tensor([[1.0], [10.0]]), None, [1, 1], is_autocast=False)
    x = torch.tensor([2.0])
    assert product.output(0, x).add_(5).item() == 7
    assert product.output(0, x).item() == 2
    assert product.output(1, x.add_(1)).item() == 30
    assert product.output(0, torch.tensor([4.0])).item() == 4


def test_a_branch_is_a_plain_tensor_to_all_that_a_model_may_do_with_it():
    branch = leading_to(torch.nn.Identity(), lambda x: 2 * x)(torch.ones(2))
    for result, expected in ((branch + 1, 3), (1 + branch, 3), (torch.ones(2) + branch, 3), (branch * branch, 4)):
        assert type(result) is torch.Tensor and result.tolist() == [expected] * 2
