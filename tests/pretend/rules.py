"""Where an op on a card refuses its arguments, or makes the host wait. Arguments go by their names in the schema."""

import torch

from tests.pretend import stream
from tests.pretend.memory import tensors_in

_INDEXING = {"index", "_unsafe_index", "index_put", "index_put_", "_index_put_impl_", "_unsafe_index_put"}
_READS_ITS_VALUE = {"masked_fill", "masked_fill_", "index_fill", "index_fill_"}


def enforce(op, name: str, arguments: dict, written: list[torch.Tensor]) -> None:
    if name == "copy_":
        _transfer(arguments["src"].is_cuda, arguments["self"].is_cuda, arguments)
    elif name == "_to_copy":
        _transfer(arguments["self"].is_cuda, result_is_on_device(arguments), arguments)
    elif name in _INDEXING:
        _one_device(op, {key: value for key, value in arguments.items() if key != "indices"}, written)
        _indexing(arguments)
    else:
        if not takes_only_a_shape(name):
            _one_device(op, arguments, written)
        if _waits(op, name, arguments):
            stream.host_read(name)


def takes_only_a_shape(name: str) -> bool:
    return name.startswith("new_") or name.endswith("_like")


def result_is_on_device(arguments: dict) -> bool:
    device = arguments.get("device")
    return device is None or device.type == "cuda"


def _transfer(from_device: bool, to_device: bool, arguments: dict) -> None:
    if from_device == to_device or not arguments["self"].numel():
        return
    waits = not arguments.get("non_blocking")
    if to_device:
        stream.upload("a copy to the device", waits)
    else:
        stream.host_read("a copy to the host", waits)


def _one_device(op, arguments: dict, written: list[torch.Tensor]) -> None:
    """A number on the host may be read, as it travels with the launch."""
    is_mixed = any(tensor.is_cpu and tensor.dim() for tensor in tensors_in(list(arguments.values())))
    if is_mixed or any(tensor.is_cpu for tensor in written):
        raise RuntimeError(stream.misplaced(f"Expected all tensors to be on the same device, but {op} got two"))
    generator = arguments.get("generator")
    if generator is not None and generator.device.type != "cuda":
        raise RuntimeError(f"Expected a 'cuda' device type for generator but found 'cpu' in {op}")


def _indexing(arguments: dict) -> None:
    indices = tensors_in(arguments["indices"])
    masks = [index for index in indices if index.dtype in (torch.bool, torch.uint8) and index.is_cuda]
    sets_a_number = "values" in arguments and arguments["values"].is_cpu
    if sets_a_number and len(masks) == len(indices) == 1 and not arguments.get("accumulate"):
        return  # torch turns this into masked_fill_
    if masks:
        stream.host_read("indexing by a mask")
    if sets_a_number or any(index.is_cpu for index in indices):
        stream.upload("indexing with the host's numbers")


def _waits(op, name: str, arguments: dict) -> bool:
    if name == "_grouped_mm":  # only bf16 has a grouped kernel; other types loop over the offsets on the host
        return arguments["self"].dtype != torch.bfloat16 and arguments.get("offs") is not None
    if name == "int8_vectorwise_quant":  # bitsandbytes looks for outliers
        return arguments.get("threshold", 0) > 0
    if name in _READS_ITS_VALUE:
        return any(value.is_cuda for value in tensors_in(arguments["value"]))
    if torch.Tag.dynamic_output_shape in op.tags:
        return arguments.get("output_size") is None
    return torch.Tag.data_dependent_output in op.tags or name == "_linalg_check_errors"
