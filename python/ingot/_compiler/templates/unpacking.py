"""Turns what a matmul's loader gives for a quantised weight into floats. A GPU is slow to convert integers, so a code's
bits are put into a float's instead, and for 16-bit floats into two at a time.
"""

import triton
import triton.language as tl

from ingot._compiler.kernels.signature import Int, Tile


def _block(*lines: str) -> tl.constexpr:
    return tl.constexpr(f"{{ .reg .b32 x, a, b; {' '.join(lines)} }}")


def _fma(kind: str, factor: int, term: int, *pairs: str) -> str:
    """`factor` and `term` are the bits of 16-bit floats."""
    given = f"mov.b32 a, {factor * 0x10001:#x}; mov.b32 b, {term * 0x10001:#x};"
    return " ".join([given, *(f"fma.rn.{kind}x2 {pair}, {pair}, a, b;" for pair in pairs)])


def _bytes(*, signed: bool) -> tuple[tl.constexpr, ...]:
    """For float32, float16 and bfloat16. The first two make a byte the lowest of 2^23 or 2^10. In bfloat16 a byte alone
    is that many times 2^-133, so it takes two factors.
    """
    flip = f"xor.b32 x, {{}}, {0x80808080 * signed:#x};"
    spread = "prmt.b32 $0, x, {0}, 0x4140; prmt.b32 $1, x, {0}, 0x4342;"
    return (
        _block(flip.format("$4"), *(f"prmt.b32 ${byte}, x, 0x4B000000, 0x744{byte};" for byte in range(4))),
        _block(flip.format("$2"), spread.format(0x64), _fma("f16", 0x3C00, 0xE400 + 128 * signed, "$0", "$1")),
        _block(
            flip.format("$2"), spread.format(0), _fma("bf16", 0x7F00, 0xC000 * signed, "$0", "$1"),
            _fma("bf16", 0x4280, 0x8000, "$0", "$1"),
        ),
    )  # fmt: skip


def _nibbles(kind: str, one: int, unit: int) -> tl.constexpr:
    """From two words, two selectors of their bytes, two shifts, the scales and the offsets. The lowest bit of `unit`
    counts as 1.
    """
    return _block(
        f"prmt.b32 x, $1, $2, $3; shr.u32 x, x, $5; lop3.b32 x, x, 0x000F000F, {unit * 0x10001:#x}, 0xEA;",
        _fma(kind, one, unit | 0x8000, "x"),
        f"fma.rn.{kind}x2 $0, x, $7, $8;",
    )


_TO_FLOAT, _TO_HALF, _TO_BFLOAT = _bytes(signed=False)
_SIGNED_TO_FLOAT, _SIGNED_TO_HALF, _SIGNED_TO_BFLOAT = _bytes(signed=True)
_NIBBLES_TO_HALF, _NIBBLES_TO_BFLOAT = _nibbles("f16", 0x3C00, 0x6400), _nibbles("bf16", 0x3F80, 0x4300)


@triton.jit
def _of_bytes(x: Tile, TO: tl.constexpr) -> Tile:
    SIGNED: tl.constexpr = x.dtype.is_int_signed()
    if tl.float32 == TO:
        raised = tl.inline_asm_elementwise(
            _SIGNED_TO_FLOAT if SIGNED else _TO_FLOAT, "=r,=r,=r,=r,r", [x], TO.value, is_pure=True, pack=4
        )
        wide = raised - (2.0**23 + 128 * SIGNED)
    else:
        HALF: tl.constexpr = _SIGNED_TO_HALF if SIGNED else _TO_HALF
        BFLOAT: tl.constexpr = _SIGNED_TO_BFLOAT if SIGNED else _TO_BFLOAT
        wide = tl.inline_asm_elementwise(
            HALF if TO.is_fp16() else BFLOAT, "=r,=r,r", [x], TO.value, is_pure=True, pack=4
        )
    return wide


@triton.jit
def _of_nibbles(words: Tile, shift: Int, scale: Tile, offset: Tile, TO: tl.constexpr, PTX: tl.constexpr) -> Tile:
    """The codes that lie in one half of a word share the instruction that brings it down."""
    low = tl.where(shift & 15 <= 12, shift & 16, shift & 24)
    if PTX and TO.primitive_bitwidth == 16 and scale.dtype == TO and offset.dtype == TO:
        # Above a word's last byte comes its sign.
        picked = tl.where(low == 24, 0xF7B3, 0x5410 + low // 8 * 0x1111)
        weights = tl.inline_asm_elementwise(
            _NIBBLES_TO_HALF if TO.is_fp16() else _NIBBLES_TO_BFLOAT, "=r,r,r,r,r,r,r,r,r",
            [words, picked, shift - low, scale, offset], scale.dtype, is_pure=True, pack=2,
        )  # fmt: skip
    else:
        unit = 0x4B000000 - (shift - low << 23)
        raised = (words >> low & 15 << shift - low | unit).to(tl.float32, bitcast=True)
        weights = tl.fma(raised - unit.to(tl.float32, bitcast=True), scale.to(tl.float32), offset.to(tl.float32))
    return weights


@triton.jit
def unpacked(b: Tile, TO: tl.constexpr, PTX: tl.constexpr) -> Tile:
    """`b` is floats or bytes; or words, the shift that brings their 4-bit codes down, scales and offsets."""
    if isinstance(b, tl.tuple):
        weights = _of_nibbles(b[0], b[1], b[2], b[3], TO, PTX)
    elif b.dtype.primitive_bitwidth == 8 and TO.is_floating():
        weights = _of_bytes(b, TO) if PTX and b.dtype.is_int() else b.to(tl.float32)
    else:
        weights = b
    return weights.to(TO)
