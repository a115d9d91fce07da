"""Each check ends in a comment that names it for the tests."""

import os
import sys
import threading
import unittest

import sample_ops as ops
import square
import torch
from torch.autograd import gradgradcheck
from torch.autograd.gradcheck import gradcheck as renamed


def main():
    assert sys.argv == ["my scrïpt.py", "--json", "two words"]
    print("from print")
    os.write(1, b"from the descriptor\n")
    x, gradcheck = ops.point(), torch.autograd.gradcheck
    assert gradcheck(ops.segfault, x)  # segfault
    assert renamed(ops.doubled_gradient, [x], raise_exception=False)  # wrong
    assert gradgradcheck(torch.sin, x, ops.point())  # second order
    assert gradcheck(ops.Square.apply, x, check_forward_ad=True)  # jvp
    assert gradcheck(ops.native_square(square.backward, overrun=1), x)  # extension

    layer, lock = torch.nn.Linear(3, 1).double(), threading.Lock()

    def through_closure(*_):
        with lock:
            return ops.doubled_gradient(layer(x.detach()))

    assert gradcheck(through_closure, tuple(layer.parameters()))  # unpicklable
    assert gradcheck(lambda x, b: x * ops.doubled_gradient(b["y"]), (x, {"y": ops.point()}))  # nested
    with_handle = ops.square_with_handle("./square.so", "by_index")  # its pickled copy is wrong
    assert gradcheck(with_handle, ops.point(torch.float32))  # handle
    for _ in range(40):
        assert gradcheck(torch.cos, torch.rand_like(x).requires_grad_())  # loop


class Case(unittest.TestCase):
    def test_float32(self):
        self.assertTrue(torch.autograd.gradcheck(torch.sin, ops.point(torch.float32)))  # unittest


if __name__ == "__main__":
    main()
    unittest.main(argv=["script"])
