"""Device detection, on made-up cards."""

from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from kernel_shared import DeviceInfo, device_info
from kernel_shared.copied.device import on_device


@pytest.fixture
def describe(monkeypatch):
    def describe(hip=None, **properties):
        monkeypatch.setattr(torch.version, "hip", hip)
        monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: SimpleNamespace(**properties))
        return device_info.__wrapped__(torch.device("cuda", 0))  # Past the cache, which a real card shares.

    return describe


def test_nvidia_reports_the_shared_memory_that_a_kernel_can_opt_in_to(describe):
    memory = {"shared_memory_per_block": 49_152, "shared_memory_per_block_optin": 232_448}
    assert describe(major=9, minor=0, multi_processor_count=132, **memory) == ("nvidia", (9, 0), 232_448, 132)


def test_amd_has_no_opt_in(describe):
    info = describe(hip="6.4", major=9, minor=4, multi_processor_count=304, shared_memory_per_block=65_536)
    assert info == ("amd", (9, 4), 65_536, 304)


def test_the_cpu_stands_for_the_interpreter():
    info = device_info(torch.device("cpu"))
    assert (info.vendor, info.has_bf16, info.has_fp8, info.is_hopper) == ("cpu", True, True, False)


@pytest.mark.parametrize(
    ("vendor", "capability", "bf16", "fp8", "hopper"),
    [
        ("nvidia", (7, 5), False, False, False),
        ("nvidia", (8, 0), True, False, False),
        ("nvidia", (8, 6), True, False, False),
        ("nvidia", (8, 9), True, True, False),
        ("nvidia", (9, 0), True, True, True),
        ("nvidia", (10, 0), True, True, False),
        ("amd", (9, 0), True, False, False),
        ("amd", (9, 4), True, True, False),
    ],
)
def test_features(vendor, capability, bf16, fp8, hopper):
    info = DeviceInfo(vendor, capability, shared_memory=0, multiprocessors=1)
    assert (info.has_bf16, info.has_fp8, info.is_hopper) == (bf16, fp8, hopper)


@pytest.mark.parametrize(("name", "switches"), [("cpu", False), ("cuda:0", False), ("cuda:1", True)])
def test_another_gpu_is_switched_to_and_the_current_one_is_bound(name, switches):
    target = torch.device(name)
    with (
        mock.patch.object(torch.cuda, "current_device", return_value=0),
        mock.patch.object(torch.cuda, "device") as switch,
        mock.patch.object(torch.cuda, "set_device") as bind,
        on_device(target),
    ):
        assert switch.call_args_list == ([mock.call(target)] if switches else [])
        assert switch.return_value.__enter__.called is switches
        assert bind.call_args_list == ([mock.call(0)] if name == "cuda:0" else [])
