"""Makes a kernel's PTX round a float to bfloat16, and widen it again, in one instruction.

To convert one number takes the unit that computes exponentials, and then a shift. To convert a pair does not, and a
pair whose low half is 0 is already the float.
"""

from __future__ import annotations

import collections
import re

_NARROWING = re.compile(r"(?m)^\s*cvt\.rn\.bf16\.f32\s+%rs(\d+), (%\w+);")
_WIDENING = re.compile(r"(?m)^\s*cvt\.f32\.bf16\s+(%\w+), %rs(\d+);")
_SHORTS = re.compile(r"\.reg \.b16\s+%rs<(\d+)>;")


def _in_function(text: str) -> str:
    mentions = collections.Counter(re.findall(r"%rs(\d+)", text))
    mentions.subtract(number for _, number in _WIDENING.findall(text))
    own = {number for number, _ in _NARROWING.findall(text) if mentions[number] == 1}
    text = _NARROWING.sub(
        lambda m: f"\tcvt.rn.bf16x2.f32 %wide{m[1]}, {m[2]}, 0f00000000;" if m[1] in own else m[0], text
    )
    text = _WIDENING.sub(lambda m: f"\tmov.b32 {m[1]}, %wide{m[2]};" if m[2] in own else m[0], text)
    return _SHORTS.sub(r"\g<0>\n\t.reg .b32 %wide<\1>;", text) if own else text


def shortened(ptx: str) -> str:
    """The results are the same bits. It changes only the numbers that have no other use."""
    return "".join(map(_in_function, re.split(r"(?=\.reg \.b16\s+%rs<)", ptx)))
