import pytest
import torch
from support.fake_gpu import use_fake_gpu


@pytest.fixture(autouse=True)
def fake_gpu():
    """Run on a fake CUDA device and yield its `FakeGpuMode`, or yield None on a real one."""
    if torch.cuda.is_available():
        yield None
    else:
        with use_fake_gpu() as mode:
            yield mode
