"""Turns a tile of quantized weights into the activations' type, in registers."""

import triton
import triton.language as tl

FP8_TO_FLOAT32 = tl.constexpr(2.0**120)  # the difference between their exponents' biases


@triton.jit
def restore_fp8(codes, scales, dtype: tl.constexpr, CONVERTS_FP8: tl.constexpr):
    """From int8 `codes`, [outputs, inputs], and `scales`, [outputs, groups]."""
    if CONVERTS_FP8:
        values = codes.to(tl.float8e4nv, bitcast=True).to(tl.float32)
    else:  # put the sign, the exponent and the mantissa where float32 has them
        values = (codes.to(tl.int32) << 20 & -0x78100000).to(tl.float32, bitcast=True)
        scales *= FP8_TO_FLOAT32  # finite below 256, which would be weights of 100,000
    return (values * _spread(scales, codes.shape[1])).to(dtype)


@triton.jit
def restore_4_bit(codes, scales, dtype: tl.constexpr):
    """From int8 `codes`, [outputs, inputs / 2], and `scales`, [outputs, groups]."""
    words, pairs = scales.to(tl.int32, bitcast=True), codes.to(tl.int16)
    zeros = _offset_float(words.to(tl.int16) & 15, dtype)
    factors = (words & -16).to(tl.float32, bitcast=True).to(dtype)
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
