"""Each rule of the pretend device fires, and what it computes is what a card would."""

import copy

import pytest
import torch

from tests import pretend
from tests.gpu.guard import no_waiting

if not pretend.is_installed():
    pytest.skip("These are tests of the pretend device.", allow_module_level=True)

import triton
import triton.language as tl

pytestmark = [pytest.mark.gpu, pytest.mark.provokes_faults]


def ones(*shape, **options):
    return torch.ones(shape, device="cuda", **options)


def captured(step):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = step()
    return graph, result


@triton.jit
def double(source, target, count, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(target + at, 2 * tl.load(source + at, at < count), at < count)


@triton.jit
def apply(FORMULA: tl.constexpr, left, right, target):
    at = tl.arange(0, 16)[:, None] * 16 + tl.arange(0, 16)[None, :]
    tl.store(target + at, FORMULA(tl.load(left + at), tl.load(right + at)))


def applied(formula, left, right, dtype):
    target = torch.empty(16, 16, dtype=dtype, device="cuda")
    apply[(1,)](formula, left.cuda(), right.cuda(), target)
    return target.cpu()


def squares(dtype):
    return torch.randn(2, 16, 16, generator=torch.Generator().manual_seed(0)).to(dtype)


MIXED = {
    "a sum": lambda x: x + torch.ones(4, 4),
    "a product": lambda x: torch.ones(4, 4) @ x,
    "a list": lambda x: torch.cat([x, torch.ones(4, 4)]),
    "a host tensor by the device's indices": lambda x: torch.ones(4)[x.long()],
    "a gather by the host's": lambda x: x.gather(0, torch.zeros(1, 4, dtype=torch.long)),
    "a host number as the target": lambda x: torch.tensor(1.0).add_(x.sum()),
}
READS = {
    "item": lambda x: x[0].item(),
    "if": lambda x: bool(x.any()),
    "tolist": lambda x: x.tolist(),
    "cpu": lambda x: x.cpu(),
    "a copy": lambda x: torch.empty(4).copy_(x),
    "a mask": lambda x: x[x > 0],
    "nonzero": lambda x: x.nonzero(),
    "unique": lambda x: x.unique(),
    "repeat_interleave": lambda x: x.repeat_interleave(x.long()),
    "masked_fill with a tensor": lambda x: x.masked_fill(x > 0, x[0]),
    "synchronize": lambda x: torch.cuda.synchronize(),
}
UPLOADS = {
    "tensor": lambda x: torch.tensor([1, 2], device="cuda"),
    "to": lambda x: torch.ones(4).to(x.device),
    "a copy": lambda x: x.copy_(torch.ones(4)),
    "a list of indices": lambda x: x[[0, 2]],
    "a number at indices": lambda x: x.__setitem__(x.long(), 1.0),
}


@pytest.mark.parametrize("case", MIXED)
def test_two_devices_do_not_mix(case):
    with pytest.raises(RuntimeError, match=r"same device|indices should be"):
        MIXED[case](ones(4, 4))


def test_autograd_and_autocast_are_those_of_cuda():
    x = ones(4, 4, requires_grad=True)
    with torch.autocast("cuda", torch.bfloat16):
        product = x @ x * torch.tensor(2.0)
        assert (product.dtype, product.exp().dtype) == (torch.bfloat16, torch.float32)
        assert (x.cpu() @ x.cpu()).dtype == torch.float32
    product.sum().backward()
    assert x.grad.is_cuda
    assert copy.deepcopy(x.grad).tolist() == [[16] * 4] * 4


@pytest.mark.parametrize("case", [*READS.values(), *UPLOADS.values()], ids=[*READS, *UPLOADS])
def test_a_capture_refuses_the_host_and_so_does_the_debug_mode(case):
    x = ones(4)
    with pytest.raises(RuntimeError, match="capturing"):
        captured(lambda: case(x))
    with no_waiting(), pytest.raises(RuntimeError, match="synchronizing"):
        case(x)


@pytest.mark.parametrize("case", READS)
def test_a_host_read_is_counted_with_its_line(case):
    x = ones(4)
    with pretend.counting() as counts:
        READS[case](x)
    assert [read.split()[0] for read in counts.host_reads] == [
        f"gpu/test_pretend.py:{READS[case].__code__.co_firstlineno}"
    ]


def test_what_stays_on_the_device_is_no_read():
    x = ones(4)
    with pretend.counting() as counts:
        x[x > 0] = 1.0
        x[x.long()].repeat_interleave(x.long(), output_size=4)
    assert counts.host_reads == counts.uploads == []


def test_grouped_products_read_their_offsets_unless_in_bf16():
    offsets = torch.tensor([8, 16], dtype=torch.int32, device="cuda")
    for dtype, reads in (torch.bfloat16, 0), (torch.float16, 1), (torch.float32, 1):
        with pretend.counting() as counts:
            product = torch._grouped_mm(ones(16, 8, dtype=dtype), ones(2, 8, 8, dtype=dtype), offs=offsets)
        assert len(counts.host_reads) == reads
        assert product.eq(8).all()


def test_a_graph_computes_only_when_replayed_and_on_the_memory_that_it_captured():
    count, doubled, factor = ones(4), ones(4), torch.tensor(10.0)

    def step():
        double[(1,)](count.add_(1), doubled, 4, 4)
        return doubled * factor

    graph, result = captured(step)
    assert count.tolist() == doubled.tolist() == [1] * 4
    assert result.isnan().all()
    factor.zero_()
    with pretend.counting() as counts:
        graph.replay()
        graph.replay()
    assert result.tolist() == [60] * 4
    assert [name for name, _ in counts.launches] == ["add_", "double", "mul"] * 2


def test_a_graph_cannot_outlive_its_inputs():
    inputs = [ones(4)]
    graph, _ = captured(lambda: (inputs[0] + 1) * 2)
    graph.replay()
    inputs.clear()
    with pytest.raises(RuntimeError, match="freed"):
        graph.replay()


def test_launches_and_their_bytes():
    table, rows, x = ones(100, 8), torch.arange(2, device="cuda"), ones(2, 8)
    with pretend.counting() as counts:
        torch.empty(9, device="cuda"), x.view(-1)[3:], x.T, torch.empty_like(x)
        x @ table.T
        x + x[0].expand(2, 8)
        table[rows]
        table[rows] = x
        x.zero_()
        double[(3,)](table, table[50:], 10, 4)
    expected = [("mm", 64 + 3200 + 800), ("add", 64 + 32 + 64), ("index", 16 + 64 + 64), ("index_put_", 16 + 64 + 64)]
    assert counts.launches == [*expected, ("zero_", 64), ("double", 40 + 40)]


def test_each_program_pays_for_what_it_reads():
    @triton.jit
    def reread(source):
        tl.load(source + tl.arange(0, 8) // 2)

    source = ones(4)
    with pretend.counting() as counts:
        reread[(3,)](source)
    assert counts.launches == [("reread", 3 * 16)]


def test_memory_is_that_of_the_live_tensors_and_starts_as_nan():
    torch.cuda.reset_peak_memory_stats()
    before, (free, total) = torch.cuda.memory_allocated(), torch.cuda.mem_get_info()
    x = torch.empty(1000, device="cuda")
    assert torch.cuda.memory_allocated() - before == free - torch.cuda.mem_get_info()[0] == 4000
    del x
    assert (torch.cuda.memory_allocated(), torch.cuda.max_memory_allocated()) == (before, before + 4000)
    assert torch.empty(4, device="cuda").isnan().all()
    assert total == torch.cuda.get_device_properties(0).total_memory
    assert (torch.cuda.get_device_name(), torch.cuda.get_device_capability()) == ("Pretend H100", (9, 0))


def test_events_time_only_if_asked_to():
    start, end, untimed = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True), torch.cuda.Event()
    for event in start, end, untimed:
        event.record()
    assert start.elapsed_time(end) >= 0
    with pytest.raises(RuntimeError, match="enable_timing"):
        start.elapsed_time(untimed)


def test_the_device_has_random_numbers_of_its_own():
    torch.manual_seed(0)
    hosts, state = torch.get_rng_state(), torch.cuda.get_rng_state()
    first, second = torch.rand(4, device="cuda"), torch.rand(4, device="cuda")
    torch.cuda.set_rng_state(state)
    assert torch.equal(torch.rand(4, device="cuda"), first) and not torch.equal(first, second)
    assert torch.equal(torch.get_rng_state(), hosts)
    assert torch.equal(torch.rand(4, device="cuda", generator=torch.Generator("cuda").manual_seed(0)), first)
    with pytest.raises(RuntimeError, match="generator"):
        torch.rand(4, device="cuda", generator=torch.Generator())


def test_pinned_memory_and_a_resized_output():
    out = torch.empty(0, device="cuda")
    torch.add(torch.ones(4).pin_memory().to("cuda", non_blocking=True), 1, out=out)
    assert torch.empty(4, pin_memory=True).copy_(out, non_blocking=True).tolist() == [2] * 4


def test_a_kernel_takes_no_host_memory_and_stays_within_its_arguments():
    with pytest.raises(ValueError, match="cpu tensor"):
        double[(1,)](torch.ones(4), ones(4), 4, 4)
    with pytest.raises(IndexError, match="loads outside"):
        double[(2,)](ones(7), ones(8), 8, 4)
    with pytest.raises(IndexError, match="stores outside"):
        double[(2,)](ones(8), ones(7), 8, 4)
    with pytest.raises(RuntimeError, match="grid"):
        double[(1, 65536)](ones(4), ones(4), 4, 4)


def test_scalars_arrive_as_in_compiled_code():
    @triton.jit
    def scale(source, target, factor, at):
        tl.store(target, tl.load(source + at.to(tl.int64)) * factor)

    source, target = ones(4, dtype=torch.bfloat16), ones(1)
    scale[(1,)](source, target, 1.001, 2)
    assert target.item() == torch.tensor(1.001).item()  # not rounded to bf16
    with pytest.raises(AttributeError, match="'to'"):
        scale[(1,)](source, target, 1.001, 1)


def test_a_masked_lane_with_no_other_is_undefined():
    @triton.jit
    def total(source, target):
        at = tl.arange(0, 4)
        tl.store(target, tl.sum(tl.load(source + at, at < 3)))

    target = ones(1)
    total[(1,)](ones(4), target)
    assert target.isnan().all()


def test_bf16_is_rounded_as_torch_rounds_it():
    x, y = squares(torch.bfloat16)
    for in_triton, in_torch in [
        (lambda x, y: x * y - x, x * y - x),
        (lambda x, y: tl.where(x > y, tl.abs(x), -y), torch.where(x > y, x.abs(), -y)),
        (lambda x, y: x + tl.full((16, 16), 0.3, tl.bfloat16), x + torch.tensor(0.3).bfloat16()),
        (lambda x, y: x.to(tl.int16, bitcast=True).to(tl.bfloat16), x.view(torch.int16).bfloat16()),
        (
            lambda x, y: (x.to(tl.int16, bitcast=True) ^ 1).to(tl.bfloat16, bitcast=True),
            (x.view(torch.int16) ^ 1).view(x.dtype),
        ),
        (lambda x, y: x.to(tl.float16), x.half()),
    ]:
        assert torch.equal(applied(in_triton, x, y, torch.float32), in_torch.float())
    wide = squares(torch.float32)[0]
    wide[0, :6] = torch.tensor([1 + 2**-8, 1 + 3 * 2**-8, 2 - 2**-9, 3.4e38, -torch.inf, torch.nan])  # ties and edges
    narrowed = applied(lambda x, y: x, wide, wide, torch.bfloat16)
    torch.testing.assert_close(narrowed, wide.bfloat16(), rtol=0, atol=0, equal_nan=True)


def test_dot_sums_bf16_in_fp32_and_cuts_fp32_to_tf32_unless_told():
    def error(formula, dtype):
        x, y = squares(dtype)
        return (applied(formula, x, y, torch.float32) - x.double() @ y.double()).abs().max()

    assert error(lambda x, y: tl.dot(x, y), torch.bfloat16) < 1e-5
    assert error(lambda x, y: tl.dot(x, y, input_precision="ieee"), torch.float32) < 1e-5
    assert 1e-3 < error(lambda x, y: tl.dot(x, y), torch.float32) < 3e-2


def test_a_4_bit_layer_can_be_captured_and_an_8_bit_one_that_looks_for_outliers_cannot():
    layers = pytest.importorskip("bitsandbytes").nn
    x = ones(2, 64, dtype=torch.float16)
    four = layers.Linear4bit(64, 64, bias=False, compute_dtype=x.dtype).cuda()
    eight = layers.Linear8bitLt(64, 64, bias=False, has_fp16_weights=False, threshold=6.0).cuda()
    expected, _ = four(x), eight(x)
    graph, result = captured(lambda: four(x))
    graph.replay()
    assert torch.equal(result, expected)
    with pytest.raises(RuntimeError, match="capturing"):
        captured(lambda: eight(x))
