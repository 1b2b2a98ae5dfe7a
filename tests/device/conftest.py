import pytest

from torchfit._base.devices import accelerator


@pytest.fixture(autouse=True)
def _needs_an_accelerator():
    if accelerator() is None:
        pytest.skip("needs an accelerator, or --simulate")
