#include "device/gpu/builtins.hpp"

namespace ingot::device {
namespace {

static_assert(Builtins::kParameterWords == 120 && StridedCopy::kMaxAxes == 16, "the PTX declares these sizes");

// `first` is the thread's index in the grid and `step` the number of threads. A fill or a copy moves 16 bytes at a time
// where the addresses allow it, and single bytes for the rest.
constexpr const char* kPtx = R"(
.version 7.0
.target sm_75
.address_size 64

.visible .entry ingot_fill(.param .align 8 .b8 words[24]) {
  .reg .pred p;
  .reg .b32 block, width, thread, blocks, value;
  .reg .b64 first, step, to, bytes, wide, i, at;
  mov.u32 block, %ctaid.x; mov.u32 width, %ntid.x; mov.u32 thread, %tid.x; mov.u32 blocks, %nctaid.x;
  cvt.u64.u32 first, thread; mad.wide.u32 first, block, width, first; mul.wide.u32 step, blocks, width;
  ld.param.u64 to, [words]; ld.param.u64 bytes, [words+8]; ld.param.u32 value, [words+16];
  mul.lo.u32 value, value, 0x01010101;
  and.b64 at, to, 15; setp.eq.u64 p, at, 0; and.b64 wide, bytes, -16; selp.b64 wide, wide, 0, p;
  shl.b64 i, first, 4;
WIDE:
  setp.ge.u64 p, i, wide; @p bra REST;
  add.u64 at, to, i; st.global.v4.b32 [at], {value, value, value, value};
  mad.lo.u64 i, step, 16, i; bra WIDE;
REST:
  add.u64 i, wide, first;
NARROW:
  setp.ge.u64 p, i, bytes; @p ret;
  add.u64 at, to, i; st.global.b8 [at], value;
  add.u64 i, i, step; bra NARROW;
}

.visible .entry ingot_copy(.param .align 8 .b8 words[960]) {
  .reg .pred p;
  .reg .b32 block, width, thread, blocks, range, a, b, c, d;
  .reg .b64 first, step, to, from, bytes, wide, i, at;
  mov.u32 block, %ctaid.x; mov.u32 width, %ntid.x; mov.u32 thread, %tid.x; mov.u32 blocks, %nctaid.x;
  cvt.u64.u32 first, thread; mad.wide.u32 first, block, width, first; mul.wide.u32 step, blocks, width;
  mov.u32 range, %ctaid.y; mov.u64 at, words; mad.wide.u32 at, range, 24, at;
  ld.param.u64 to, [at]; ld.param.u64 from, [at+8]; ld.param.u64 bytes, [at+16];
  or.b64 at, to, from; and.b64 at, at, 15; setp.eq.u64 p, at, 0; and.b64 wide, bytes, -16; selp.b64 wide, wide, 0, p;
  shl.b64 i, first, 4;
WIDE:
  setp.ge.u64 p, i, wide; @p bra REST;
  add.u64 at, from, i; ld.global.v4.b32 {a, b, c, d}, [at];
  add.u64 at, to, i; st.global.v4.b32 [at], {a, b, c, d};
  mad.lo.u64 i, step, 16, i; bra WIDE;
REST:
  add.u64 i, wide, first;
NARROW:
  setp.ge.u64 p, i, bytes; @p ret;
  add.u64 at, from, i; ld.global.u8 a, [at];
  add.u64 at, to, i; st.global.b8 [at], a;
  add.u64 i, i, step; bra NARROW;
}

.visible .entry ingot_gather(.param .align 8 .b8 words[424]) {
  .reg .pred p;
  .reg .b32 block, width, thread, blocks, unit, left, a, b, c, d;
  .reg .b64 step, to, from, units, i, rest, outer, index, size, stride, at;
  mov.u32 block, %ctaid.x; mov.u32 width, %ntid.x; mov.u32 thread, %tid.x; mov.u32 blocks, %nctaid.x;
  cvt.u64.u32 i, thread; mad.wide.u32 i, block, width, i; mul.wide.u32 step, blocks, width;
  ld.param.u64 units, [words+16]; ld.param.u32 unit, [words+24];
UNIT:
  setp.ge.u64 p, i, units; @p ret;
  ld.param.u64 to, [words]; ld.param.u64 from, [words+8]; ld.param.u32 left, [words+32];
  mov.u64 at, words; mov.u64 rest, i;
AXIS:
  .pragma "nounroll";
  ld.param.u64 size, [at+40]; div.u64 outer, rest, size;
  mul.lo.u64 index, outer, size; sub.u64 index, rest, index; mov.u64 rest, outer;
  ld.param.u64 stride, [at+48]; mad.lo.u64 to, index, stride, to;
  ld.param.u64 stride, [at+56]; mad.lo.u64 from, index, stride, from;
  add.u64 at, at, 24; sub.u32 left, left, 1; setp.ne.u32 p, left, 0; @p bra AXIS;
  setp.eq.u32 p, unit, 1; @p ld.global.u8 a, [from]; @p st.global.b8 [to], a;
  setp.eq.u32 p, unit, 2; @p ld.global.u16 a, [from]; @p st.global.b16 [to], a;
  setp.eq.u32 p, unit, 4; @p ld.global.b32 a, [from]; @p st.global.b32 [to], a;
  setp.eq.u32 p, unit, 8; @p ld.global.v2.b32 {a, b}, [from]; @p st.global.v2.b32 [to], {a, b};
  setp.eq.u32 p, unit, 16; @p ld.global.v4.b32 {a, b, c, d}, [from]; @p st.global.v4.b32 [to], {a, b, c, d};
  add.u64 i, i, step; bra UNIT;
}
)";

} // namespace

Builtins::Builtins(GpuDevice& device) : module_(device, device.driver().module_unload) {
  const Driver& driver = device.driver();
  driver.check(driver.module_load(module_.out(), kPtx), "load the runtime's own kernels");
  for (const auto& [handle, name] :
       {std::pair{&fill_, "ingot_fill"}, std::pair{&copy_, "ingot_copy"}, std::pair{&gather_, "ingot_gather"}}) {
    driver.check(driver.module_function(handle, module_.get(), name), "find kernel", name);
  }
}

} // namespace ingot::device
