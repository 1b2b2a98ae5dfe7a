from importlib.util import find_spec

import pytest

needs_safetensors = pytest.mark.skipif(
    not find_spec("safetensors"), reason="needs the safetensors package, which Wine cannot load"
)
SAFETENSORS = pytest.param("weights.safetensors", marks=needs_safetensors)
