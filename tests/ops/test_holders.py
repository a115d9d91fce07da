"""A probe's tensor takes an input's place however that is held, for a spec's op and a captured call alike."""

from collections import UserDict, namedtuple
from dataclasses import dataclass
from types import SimpleNamespace

import pytest
import torch

from gradcheck_cli.capture.live.factory import CapturedFactory
from gradcheck_cli.capture.live.hook import LiveCall
from gradcheck_cli.capture.live.parameters import with_nested
from gradcheck_cli.capture.live.torch_settings import TorchSettings
from gradcheck_cli.ops.flat_op import SetupError
from gradcheck_cli.ops.flatten import flatten_call

Pair = namedtuple("Pair", "first second")


@dataclass(frozen=True, slots=True)
class Frozen:
    value: object


class Defaulting(dict):
    def __getitem__(self, key):
        return self.get(key)


class Rows(list):
    pass


HOLDERS = {
    "box.value": Frozen,
    "box.value[1][0]": lambda x: Frozen((None, (x,))),
    "box.pair.second": lambda x: SimpleNamespace(pair=Pair(0, x)),
    "box['a']": lambda x: Defaulting(a=x),
    "box['b']": lambda x: UserDict(b=x),
    "box[0]": lambda x: Rows([x]),
}


def captured(function, *arguments):
    call = with_nested(LiveCall.bind("gradcheck", (function, arguments), {}))
    return CapturedFactory(call, TorchSettings.now())("float32", "cpu", {}, 0)


@pytest.mark.parametrize("flatten", [captured, lambda function, box: flatten_call(function, [box], {})])
@pytest.mark.parametrize("name", HOLDERS)
def test_the_op_finds_the_stand_in_under_the_slots_name(name, flatten):
    flat = flatten(lambda box: 2 * eval(name), HOLDERS[name](torch.ones(1, requires_grad=True)))
    assert [slot.name for slot in flat.slots] == [name]
    assert flat.call(torch.tensor(3.0)) == (6,)


def test_an_input_that_is_reached_by_an_earlier_view_is_refused():
    x = torch.ones(2, requires_grad=True)
    view = x[:1]
    flat = captured(lambda x: x * view, x)
    with pytest.raises(SetupError, match="reaches x by a way that no probe can shift"):
        flat.call(*flat.tensors)
