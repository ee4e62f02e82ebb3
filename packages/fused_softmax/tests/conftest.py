import pytest

from fused_softmax import _plan


@pytest.fixture
def full_walks(monkeypatch):
    """Keep walks at the table's length, although the inputs are too small to fill a GPU."""
    monkeypatch.setattr(_plan, "_BUSY_WARPS", 1e-6)
    _plan.make_plan.cache_clear()
    yield
    _plan.make_plan.cache_clear()
