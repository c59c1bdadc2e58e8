"""Turns a tile of quantized weights into the activations' type, in registers."""

import triton
import triton.language as tl

FP8_TO_FLOAT32 = tl.constexpr(2.0**120)  # the difference between their exponents' biases
# A byte to both of its `_offset_float`s: multiplying puts its upper nibble in the upper half.
SPREAD_NIBBLES = tl.constexpr(
    "{.reg .b32 both; mul.lo.u32 both, $2, 0x1001; lop3.b32 both, both, 0x000F000F, $3, 0xEA;"
    "mov.b32 {$0, $1}, both;}"
)


@triton.jit
def restore_fp8(codes, scales, dtype: tl.constexpr, IS_HOPPER: tl.constexpr):
    """From int8 `codes`, [outputs, inputs], and `scales`, [outputs, groups]."""
    if IS_HOPPER:
        values = codes.to(tl.float8e4nv, bitcast=True).to(tl.float32)
    else:  # put the sign, the exponent and the mantissa where float32 has them
        values = (codes.to(tl.int32) << 20 & -0x78100000).to(tl.float32, bitcast=True)
        scales *= FP8_TO_FLOAT32  # finite below 256, which would be weights of 100,000
    return (values * _spread(scales, codes.shape[1])).to(dtype)


@triton.jit
def restore_4_bit(codes, scales, dtype: tl.constexpr, IS_HOPPER: tl.constexpr):
    """From int8 `codes`, [outputs, inputs / 2], and `scales`, [outputs, groups]."""
    words = scales.to(tl.int32, bitcast=True)
    zeros = _offset_float(words.to(tl.int16) & 15, dtype)
    factors = (words & -16).to(tl.float32, bitcast=True).to(dtype)
    if IS_HOPPER and dtype != tl.float32:  # whose memory outruns the compiler's own code
        pairs = codes.to(tl.uint8, bitcast=True).to(tl.int32)
        offsets = tl.full((1, 1), 0x64006400 if dtype == tl.float16 else 0x43004300, tl.int32)
        low, high = tl.inline_asm_elementwise(
            SPREAD_NIBBLES, "=h,=h,r,r", [pairs, offsets], (tl.int16, tl.int16), True, 1
        )
        values = tl.interleave(low, high).to(dtype, bitcast=True)
    else:
        pairs = codes.to(tl.int16)
        values = _offset_float(tl.interleave(pairs & 15, pairs >> 4 & 15), dtype)
    return (values - _spread(zeros, values.shape[1])) * _spread(factors, values.shape[1])


@triton.jit
def _offset_float(nibbles, dtype: tl.constexpr):
    """The nibble plus a constant. Writing it into a mantissa is much faster than converting."""
    if dtype == tl.float16:
        result = (nibbles | 0x6400).to(dtype, bitcast=True)
    elif dtype == tl.bfloat16:
        result = (nibbles | 0x4300).to(dtype, bitcast=True)
    else:
        result = nibbles.to(dtype)
    return result


@triton.jit
def _spread(values, INPUTS: tl.constexpr):
    """[outputs, groups] to what broadcasts to [outputs, inputs]."""
    OUTPUTS: tl.constexpr = values.shape[0]
    GROUPS: tl.constexpr = values.shape[1]
    if GROUPS > 1:
        values = tl.broadcast_to(values[:, :, None], OUTPUTS, GROUPS, INPUTS // GROUPS)
        values = values.reshape(OUTPUTS, INPUTS)
    return values
