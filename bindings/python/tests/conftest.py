import pytest
from support import require


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not require("torch").cuda.is_available():
        pytest.skip("PyTorch finds no GPU")
