"""What the kernel packages' tests and benchmarks have in common. Importing it does not import Triton."""

from .accuracy import assert_close
from .copied.device import DeviceInfo, device_info
from .timing import gpu_ms, host_us

__all__ = ["DeviceInfo", "assert_close", "device_info", "gpu_ms", "host_us"]
