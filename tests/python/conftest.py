import pytest
import torch

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA GPU is attached")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=needs_gpu)])
def device(request):
    return request.param


@pytest.fixture
def gpu():
    if not torch.cuda.is_available():
        pytest.skip("no CUDA GPU is attached")
    return "cuda"


@pytest.fixture
def opaque_kernels(monkeypatch):
    """For a test of how users' kernels are launched, which a lifted one is not."""
    monkeypatch.setenv("INGOT_LIFT", "0")


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def _ranks(count):
    from ranks import Ranks

    with Ranks(count) as ranks:
        yield ranks


@pytest.fixture(scope="module")
def two():
    yield from _ranks(2)


@pytest.fixture(scope="module")
def four():
    yield from _ranks(4)
