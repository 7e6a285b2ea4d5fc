"""Per-token estimates of the KL divergence from a policy to its reference."""

from torch import Tensor

MAX_EXPONENT = 20.0  # e^20 is far past any useful ratio, and the product of two is finite in fp32


def kl_estimate(logprobs: Tensor, ref_logprobs: Tensor, estimator: str = "k3") -> Tensor:
    """With g = reference - policy: k1 = -g, and k3 = exp(g) - g - 1 (Schulman 2020), where g is at most 20."""
    gap = ref_logprobs - logprobs
    if estimator == "k1":
        return -gap
    if estimator == "k3":
        gap = gap.clamp(max=MAX_EXPONENT)
        return gap.expm1() - gap
    raise ValueError(f"estimator is {estimator!r}; use 'k1' or 'k3'.")
