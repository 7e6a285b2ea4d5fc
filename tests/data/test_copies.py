import dataclasses
import threading

import numpy as np
import torch

from covey.data import copies
from covey.data.copies import own_copies, own_copy


@dataclasses.dataclass
class Board:
    cells: list


def test_each_place_gets_its_own_copy_of_one_value():
    value = {"tests": (["x"],), "board": Board([1]), "grid": np.zeros(2), "seen": {1}, "row": torch.zeros(9, 2)[0]}
    first, second = own_copies([value, value])
    first["tests"][0].append("y")
    first["board"].cells.append(2)
    first["grid"] += 1
    first["seen"].add(2)
    first["row"] += 1
    for other in (value, second):
        assert (other["tests"], other["board"], other["seen"]) == ((["x"],), Board([1]), {1})
        assert other["grid"].tolist() == other["row"].tolist() == [0, 0]
    assert second["row"].untyped_storage().nbytes() == 8


def test_a_value_that_holds_itself():
    value = [1]
    value.append({"again": value})
    copied = own_copy(value)
    assert copied is not value and copied[1]["again"] is copied


def test_handles_are_shared_and_what_is_round_them_is_not(said):
    class Sandbox:
        def run(self):
            return self

        def __del__(self):
            closed.append(True)

    closed = []
    sandbox = Sandbox()
    value = {"lock": threading.Lock(), "sandbox": Board([sandbox]), "run": sandbox.run, "mark": object(), "tests": []}
    copied = own_copies([value] * 3)[2]
    assert [name for name in value if copied[name] is not value[name]] == ["tests"]
    assert not closed and said.text.count("A Board in the data") == 1


def test_large_values_are_not_copied():
    grid = np.zeros(copies.MOST_BYTES // 8 + 1)
    index = Board([[n] for n in range(copies.MOST_PARTS)])
    holder = Board([index.__eq__])
    copied = own_copy([grid, index, holder])
    assert np.shares_memory(copied[0], grid) and copied[1] is index and copied[2] is holder
    assert grid.flags.writeable and not copied[0].flags.writeable
