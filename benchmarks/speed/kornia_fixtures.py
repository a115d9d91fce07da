"""The fixtures that kornia's tests take, which its source package leaves out."""

import pytest
import torch


@pytest.fixture
def device():
    return torch.device("cpu")


@pytest.fixture
def dtype():
    return torch.float32
