"""The launches and the bytes of a decode step at Qwen2.5-1.5B's size, as the pretend device counts them.

Two layers are run, and the second stands for the other 26. For other sizes:

    python -m tests.pretend -m tests.gpu.test_decode_counts ROWS TOKENS SIBLINGS
"""

import sys
from collections import Counter
from concurrent.futures import Future

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

from covey.check.stand_ins import random_model
from covey.generate.draws import Filters
from covey.generate.graphs import Graphs
from covey.generate.paged import PagedGenerator
from covey.generate.protocol import Job, Request
from covey.models.network import Network
from covey.trace import Segment
from tests import pretend

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not pretend.is_installed(), reason="a real card does not count")]

LAYERS = 28


def counted_step(model, rows, tokens, siblings):
    """The launches of a step of 28 such layers. Siblings share their first half."""
    network = Network(model.cuda(), temperature=0.7, autocast=torch.bfloat16)
    generator = PagedGenerator(Filters(), [0], graphs=Graphs())
    with torch.no_grad(), generator.serving(network, rows):
        scheduler = generator.scheduler
        for row in range(rows):
            ids = (row // siblings,) * (tokens // 2) + (row,) * (tokens // 2)
            scheduler.add(Job(Request(Segment(ids), 9, (row,)), Future()))
        for row in scheduler.waiting:  # placed with no prefill, which would take hours here
            row.tables = scheduler.cache.place(row.ids, reusable=0, spare=0).tables
        decoder, live = scheduler.decoder, list(scheduler.waiting)
        decoder.step(scheduler.cache, decoder.state(live[:1], 1, 1, tokens // 16))  # first uses have their trials
        state = decoder.state(live, 1, rows, tokens // 16)
        with pretend.counting() as counts:
            decoder.step(scheduler.cache, state)
    assert not counts.host_reads and not counts.uploads
    first, second = (at for at, launch in enumerate(counts.launches) if launch.name.endswith("parts_kernel"))
    return counts.launches + (LAYERS - 2) * counts.launches[first:second]


def least_bytes(rows, tokens, siblings):
    """1,544 million weights in bf16, 28,672 bytes of keys and values per token, and the logits out and in."""
    return 2 * 1_543_714_304 + 28_672 * (tokens // 2) * (rows + rows // siblings) + 4 * rows * 151_936


def qwen():
    with torch.device("meta"):
        model = random_model("Qwen2.5-1.5B", num_hidden_layers=2)
    model.to_empty(device="cpu").tie_weights()
    for x in (*model.parameters(), *model.buffers()):
        x.data.zero_()  # what is counted does not depend on them
    return model


def test_a_step_takes_at_most_12_launches_a_layer_and_little_more_than_the_least_bytes():
    launches = counted_step(qwen(), rows=64, tokens=1024, siblings=8)
    assert len(launches) <= 12 * LAYERS, Counter(launch.name for launch in launches)
    assert 1 <= sum(launch.bytes for launch in launches) / least_bytes(64, 1024, 8) <= 1.3


def small():
    return random_model("30M", vocab_size=16, hidden_size=128, intermediate_size=64, num_hidden_layers=2)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_lora_adds_no_launch_and_no_byte(dtype):
    adapted = get_peft_model(small().to(dtype), LoraConfig(target_modules="all-linear"))
    launches = counted_step(adapted, 2, 32, 1)
    assert launches == counted_step(small().to(dtype), 2, 32, 1) and len(launches) <= 12 * LAYERS


def test_nor_does_qlora_where_the_card_has_room(tmp_path):
    pytest.importorskip("bitsandbytes")
    small().save_pretrained(tmp_path)
    bits = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_compute_dtype=torch.bfloat16)
    packed = AutoModelForCausalLM.from_pretrained(
        tmp_path, quantization_config=bits, device_map="cuda:0", use_kernels=False
    )
    assert counted_step(get_peft_model(packed, LoraConfig()), 2, 32, 1) == counted_step(small(), 2, 32, 1)


if __name__ == "__main__":
    sizes = list(map(int, sys.argv[1:]))
    launches = counted_step(qwen(), *sizes)
    moved = sum(launch.bytes for launch in launches)
    print(f"{len(launches) / LAYERS:.1f} launches a layer; {moved / 1e9:.2f} GB, {moved / least_bytes(*sizes):.2f}x")
    for name, count in Counter(launch.name for launch in launches).items():
        print(f"{name:30}{count:5}{sum(launch.bytes for launch in launches if launch.name == name) / 1e6:10,.0f} MB")
