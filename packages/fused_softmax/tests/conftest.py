import pytest

from fused_softmax._softmax import partition


@pytest.fixture
def full_walks(monkeypatch):
    """Keep walks at the table's length, although the inputs are too small to fill a GPU."""
    monkeypatch.setattr(partition, "_BUSY_WARPS", 1e-6)
    partition.make_plan.cache_clear()
    yield
    partition.make_plan.cache_clear()
