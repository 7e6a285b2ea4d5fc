"""A model that lacks the fast paths, be it the policy or a reward model, attends by torch's SDPA."""

import torch
import torch.nn.functional as F

from covey.models.backbone import Capability
from tests import tiny


def test_no_pass_leaves_sdpa_to_cudnn(monkeypatch):
    trainer = tiny.sgd_trainer(
        gradient_checkpointing=True, reward_funcs=[tiny.classifier()], reward_processing_classes=[tiny.tokenizer()]
    )
    trainer._run.engine.network.policy.lacks[Capability.SHARED_PREFIXES] = "the test says so"
    next(iter(trainer._run.scorer.models.values())).packed = None
    usual, allowed = F.scaled_dot_product_attention, []

    def attend(*args, **options):
        allowed.append(torch.backends.cuda.cudnn_sdp_enabled())
        return usual(*args, **options)

    monkeypatch.setattr(F, "scaled_dot_product_attention", attend)
    trainer.update(trainer.sample())
    assert allowed and not any(allowed) and torch.backends.cuda.cudnn_sdp_enabled()
