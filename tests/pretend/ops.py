"""A CUDA kernel for every aten op: it holds the call to the rules, and runs the CPU's kernel on the same bytes."""

import functools
import warnings

import torch
from torch import Tensor

from tests.pretend import memory, rules, runtime, stream, traffic
from tests.pretend.cuda_only import STAND_INS
from tests.pretend.memory import map_tensors, tensors_in

_ONLY_METADATA = {"resize_", "resize_as_", "set_", "is_set_to", "_unsafe_view", "unsafe_split", "is_same_size"}
_libraries = {space: torch.library.Library(space, "IMPL") for space in ("aten", "bitsandbytes")}


class Kernel:
    def __init__(self, op) -> None:
        self.op = op
        self.name = op._schema.name.partition("::")[2]
        self.compute = STAND_INS.get(op, op)
        self.names = [argument.name for argument in op._schema.arguments]
        self.written = [x.name for x in op._schema.arguments if x.alias_info and x.alias_info.is_write]
        self.allocates = self.name.removeprefix("new_").startswith("empty")
        self.launches = not self.allocates and self.name not in ("_local_scalar_dense", "record_stream")
        self.is_random = torch.Tag.nondeterministic_seeded in op.tags

    def __call__(self, *args, **kwargs):
        with torch._C.DisableTorchFunction():
            arguments = dict(zip(self.names, args, strict=False), **kwargs)
            written = tensors_in([arguments.get(name) for name in self.written])
            rules.enforce(self.op, self.name, arguments, written)
            sides = {id(tensor): self._host_side(tensor) for tensor in tensors_in(list(arguments.values()))}
            on_host = {key: map_tensors(lambda x: sides[id(x)], value) for key, value in arguments.items()}
            if "device" in self.names and rules.result_is_on_device(arguments):
                on_host["device"] = torch.device("cpu")
            targets = [sides[id(tensor)] for tensor in written]
            run = functools.partial(self._run, on_host, len(args), targets)

            if stream.capture is None:
                result, _ = run()
            else:
                stream.capture.will_write(targets)
                result, made = run()
                used = [sides[id(x)] for x in tensors_in(list(arguments.values())) if x.is_cuda]
                again = None if self.allocates else functools.partial(_run_into, made, run)
                stream.capture.add(self.name, again, [] if rules.takes_only_a_shape(self.name) else used, made)

            if not rules.result_is_on_device(arguments):
                return result
            originals = {id(side): _follow(tensor, side) for tensor, side in zip(written, targets, strict=True)}
            return map_tensors(lambda x: originals[id(x)] if id(x) in originals else memory.on_device(x), result)

    @staticmethod
    def _host_side(tensor: Tensor) -> Tensor:
        if tensor.is_cpu and not tensor.dim() and stream.capture is not None:
            return tensor.clone()  # a graph keeps the number that it was captured with
        return memory.on_host(tensor)

    def _run(self, arguments: dict, positional: int, written: list[Tensor]):
        """The op's result, and the new tensors in it."""
        with torch._C._DisableAutocast():
            if self.is_random:
                with runtime.drawing_from(arguments.get("generator")):
                    result = self._compute(
                        {k: None if k == "generator" else v for k, v in arguments.items()}, positional
                    )
            else:
                result = self._compute(arguments, positional)
        made = [tensor for tensor in tensors_in(result) if not any(tensor is target for target in written)]
        if self.allocates and made[0].is_cpu:
            memory.poison(made[0])
        if stream.counters and self.launches and any(tensor.numel() for tensor in made + written):
            stream.launched(self.name, traffic.bytes_moved(self.name, arguments, written, made))
        return result, made

    def _compute(self, arguments: dict, positional: int):
        items = list(arguments.items())
        return self.compute(*(value for _, value in items[:positional]), **dict(items[positional:]))


def _run_into(outputs: list[Tensor], run) -> None:
    for output, new in zip(outputs, run()[1], strict=True):
        output.copy_(new)


def _follow(tensor: Tensor, side: Tensor) -> Tensor:
    """An op may resize the tensor that it writes to."""
    if tensor.data_ptr() != side.data_ptr():
        tensor.set_(memory.on_device(side))
    elif tensor.shape != side.shape:
        tensor.as_strided_(side.shape, side.stride())
    return tensor


def install() -> None:
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    with warnings.catch_warnings(action="ignore"):  # of each kernel that is overridden
        for full_name in torch._C._dispatch_get_all_op_names():
            space, _, rest = full_name.partition("::")
            if space not in _libraries:
                continue
            name, _, overload = rest.partition(".")
            op = getattr(getattr(getattr(torch.ops, space), name), overload or "default")
            has_cpu_kernel = has_kernel(full_name, "CPU")
            if op in STAND_INS:
                _libraries[space].impl(op, Kernel(op), "CUDA")
            elif op.is_view or torch.Tag.inplace_view in op.tags or name in _ONLY_METADATA:
                if has_cpu_kernel:  # which does not look at the device
                    _libraries[space].impl(op, functools.partial(op._op_dk, torch._C.DispatchKey.CPU), "CUDA")
            elif has_cpu_kernel or has_kernel(full_name, "CompositeExplicitAutograd"):
                _libraries[space].impl(op, Kernel(op), "CUDA")
            elif has_kernel(full_name, "CUDA") and has_kernel(full_name, "CompositeImplicitAutograd"):
                for key in ("CUDA", "AutogradCUDA"):  # a CUDA build of torch has a real kernel for it
                    _libraries[space].impl(op, op.decompose, key)
