import pytest


@pytest.fixture
def fresh_pytorch():
    """PyTorch has compiled nothing, and its random numbers are seeded."""
    import torch

    torch.compiler.reset()
    torch.manual_seed(0)
