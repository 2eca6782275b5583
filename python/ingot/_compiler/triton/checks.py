"""Checks in Ingot's own kernels, from which a caller that waits can recover.

A failed assertion ends an NVIDIA GPU's context. So in a package, a kernel first looks at its last parameter, which
Triton adds and leaves null. If the runtime has put an address there, the kernel writes the check's code and a value to
it and goes on. Whatever follows a check must therefore be safe after a failure too, whatever it then computes.
"""

from __future__ import annotations

import re
import zlib
from typing import Any

import triton.language as tl

from ingot.errors import ExportError

# The key under which `report_through` hands the parameter's name to the two builtins.
_PARAMETER = "ingot_report"
# The first failure stays, since later ones may follow from it. One store writes both words, so they never disagree.
_REPORT = (
    "{{ .reg .pred on; .reg .b64 at, first, code; ld.param.u64 at, [{parameter}]; "
    "setp.ne.u32 on, $1, 0; setp.ne.and.u64 on, at, 0, on; selp.u32 $0, 1, 0, on; "
    "mov.u64 first, 0; @on ld.volatile.global.u64 first, [at]; setp.eq.and.u64 on, first, 0, on; "
    "mov.u64 code, {code}; @on st.volatile.global.v2.u64 [at], {{code, $2}}; }} "
    "// check {code} {parameter} {valued:d} {text}"
)
_LISTED = re.compile(r"// check (\d+) (\S+) ([01]) ([0-9a-f]*)")


@tl.core.builtin
def reported(failed: Any, text: Any, value: Any = None, _semantic: Any = None) -> Any:
    """Where `failed` holds, tries to tell the caller, and says whether it could."""
    parameter, own = _semantic.builder.codegen_fns.get(_PARAMETER), {"_semantic": _semantic}
    if parameter is None:
        return tl.constexpr(False)
    words = tl.constexpr(text).value.encode()
    assembly = _REPORT.format(
        parameter=parameter, code=zlib.crc32(words) + 1, valued=value is not None, text=words.hex()
    )
    operands = [tl.cast(failed, tl.int32, **own), tl.cast(0 if value is None else value, tl.int64, **own)]
    told = tl.inline_asm_elementwise(assembly, "=&r,r,l", operands, tl.int32, is_pure=False, pack=1, **own)
    return tl.cast(told, tl.int1, **own)


@tl.core.builtin
def ensure(holds: Any, text: Any, _semantic: Any = None) -> None:
    """`tl.device_assert`, for a kernel that may go on after a failure."""
    if _PARAMETER in _semantic.builder.codegen_fns and _semantic.builder.options.debug:
        holds = _semantic.or_(holds, reported(_semantic.not_(holds), text, _semantic=_semantic))
    tl.device_assert(holds, text, _semantic=_semantic)


def report_through(source: Any, index: int) -> Any:
    """Makes the checks of an `ASTSource` for an NVIDIA GPU look at its parameter with that index."""
    plain = source.make_ir

    def make_ir(target: Any, options: Any, functions: dict[str, Any], *others: Any) -> Any:
        return plain(target, options, functions | {_PARAMETER: f"{source.name}_param_{index}"}, *others)

    source.make_ir = make_ir
    return source


def fields(ptx: str, name: str, params: list[str]) -> dict[str, Any]:
    """What a kernel's record in a plan says of its checks."""
    found = sorted(set(_LISTED.findall(ptx)))
    if any(parameter != f"{name}_param_{len(params) - 1}" for _, parameter, _, _ in found):
        raise ExportError(f"kernel {name} would report a failed check through {found[0][1]}, which is not its last")
    checks = [
        {"code": int(code), "text": bytes.fromhex(text).decode(), "valued": valued == "1"}
        for code, _, valued, text in found
    ]
    return {"checks": checks} if checks else {}
