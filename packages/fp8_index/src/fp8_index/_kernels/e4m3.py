"""e4m3 values on GPUs where Triton has no such type, and they arrive as bytes."""

import triton
import triton.language as tl


@triton.jit
def as_matmul_operand(values: tl.tensor) -> tl.tensor:
    """e4m3 values as they are, or their bytes decoded to float16, which holds each exactly."""
    if values.dtype == tl.uint8:
        bits = values.to(tl.uint16)
        magnitude = bits & 0x7F
        # Lined up with float16's fields, subnormals too, the value is off only by the exponent biases: 2^(15 - 7).
        moved = tl.where(magnitude == 0x7F, 0x7E00, (bits & 0x80) << 8 | magnitude << 7)
        operand = moved.to(tl.uint16).to(tl.float16, bitcast=True) * 256.0
    else:
        operand = values
    return operand
