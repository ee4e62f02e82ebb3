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


@triton.jit
def store_e4m3(pointers: tl.tensor, values: tl.tensor, live: tl.tensor) -> None:
    """Round float32 values, NaN or no larger than 464, to nearest even, and store them as e4m3 or as its bytes."""
    if pointers.dtype.element_ty == tl.uint8:
        bits = values.to(tl.int32, bitcast=True)
        magnitude = bits & 0x7FFFFFFF
        normal = ((magnitude + 0x7FFFF + (magnitude >> 20 & 1)) >> 20) - ((127 - 7) << 3)
        # Next to 2^14, a float32's step is that of e4m3's subnormals, so the addition rounds.
        subnormal = (tl.abs(values) + 2.0**14).to(tl.int32, bitcast=True) & 0xF
        code = tl.where(magnitude > 0x7F800000, 0x7F, tl.where(tl.abs(values) < 2.0**-6, subnormal, normal))
        tl.store(pointers, (code | (bits >> 24 & 0x80)).to(tl.uint8), live)
    else:
        tl.store(pointers, values.to(tl.float8e4nv), live)
