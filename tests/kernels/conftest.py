import pytest
import torch


@pytest.fixture(autouse=True)
def deterministic_mode():
    """Seed the RNG. In this mode `torch.empty` also fills with NaN, exposing unwritten outputs."""
    torch.manual_seed(0)
    torch.use_deterministic_algorithms(True, warn_only=True)
    yield
    torch.use_deterministic_algorithms(False)
