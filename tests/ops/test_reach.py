"""The walk from an op stays within the user's code, and still finds what that hides in Python's own."""

import copy
import copyreg
import functools
import types

import torch

from gradcheck_cli.ops.reach import Reach


class Stranger:
    weight = torch.ones(2)


def test_a_registry_of_the_standard_library_is_not_followed(monkeypatch):
    monkeypatch.setitem(copyreg.dispatch_table, Stranger, lambda stranger: (Stranger, ()))
    assert not Reach(lambda x: copy.copy(x)).tensors
    assert not Reach(lambda x: copyreg.dispatch_table.get(type(x))).tensors


def test_tensors_behind_standard_wrappers_are_found():
    weight, held = torch.ones(2), types.SimpleNamespace(bias=torch.ones(2))
    op = functools.singledispatch(lambda x: copy.copy(x) * weight + held.bias)
    assert set(Reach(op).tensors) == {id(weight), id(held.bias)}
