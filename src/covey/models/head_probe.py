"""Whether the tiled head can stand in for a model's own, and what it must then do to the product."""

import torch
from torch import Tensor, nn

from covey.functional._tile import LogitTransform
from covey.models.backbone import Backbone
from covey.models.forest import Reading
from covey.models.inputs import Inputs
from covey.models.network import Network
from covey.models.overrides import has_own_forward

_SMALL = 2.0**-20  # no cap shows on this
_LARGE = 2.0**24  # and on this only a cap does


def head_fault(network: Network) -> str | None:
    """Sets the policy's `after_head`. Each config has its own words for a scale and a cap, so they are measured."""
    policy = network.policy
    head = network.output_layer
    is_patched = has_own_forward(head) and not hasattr(head, "_hf_hook")  # accelerate's only moves tensors
    if type(head) is not nn.Linear or is_patched:
        return "its output head is adapted, or is not a plain linear layer"
    if head._forward_hooks or head._forward_pre_hooks or head._backward_hooks or head._backward_pre_hooks:
        return "its output head has a hook"

    dtype = torch.float32 if policy.device.type == "mps" else torch.float64
    product = torch.linspace(-60, 60, 3 * head.out_features, dtype=dtype, device=policy.device).view(3, -1)
    product[0, :2] = product.new_tensor([_SMALL, _LARGE])
    inputs = Inputs.padded([Reading((1, 0, 1), range(3))], policy.device)
    head_inputs, logits = _run_with_product(policy, head, inputs, product)
    if not head_inputs:
        return "it does not call its output head"
    tolerance = 1e-4 if head.weight.dtype in (torch.float32, torch.float64) else 2e-2
    if not torch.allclose(head_inputs[0][0].float(), policy.hidden(inputs).float(), rtol=tolerance, atol=tolerance):
        return "its head takes something other than its last hidden state"
    transform = _measured(*logits[0, :2].tolist())
    if logits.shape != product.shape or not torch.allclose(transform(product), logits.to(dtype), rtol=1e-5, atol=1e-5):
        return "its logits are changed after its head, by more than a scale and a cap"
    policy.after_head = transform
    return None


def _run_with_product(
    policy: Backbone, head: nn.Module, inputs: Inputs, product: Tensor
) -> tuple[list[Tensor], Tensor]:
    """What the head was given, and the logits that the model makes of this product in place of the head's own."""
    seen = []

    def replace_product(_: nn.Module, given: tuple[Tensor], out: Tensor) -> Tensor:
        seen.append(given[0])
        return product.view(out.shape).clone()

    with head.register_forward_hook(replace_product):
        logits, _ = policy.logits(inputs)
    return seen, logits


def _measured(of_small: float, of_large: float) -> LogitTransform:
    """From the logits for those two products. Twelve digits leave out the rounding of the measurement."""
    scale = float(f"{of_small / _SMALL:.12g}")
    is_capped = 0 < of_large < scale * _LARGE / 2
    return LogitTransform(scale=scale, softcap=float(f"{of_large:.12g}") if is_capped else None)
