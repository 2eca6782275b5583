#include "device/gpu/patches.hpp"

#include <utility>

namespace ingot::device {
namespace {

constexpr unsigned kThreads = 32;

static_assert(sizeof(Patches::Batch) == 8168 && offsetof(Patches::Batch, values) == 3272 &&
                  offsetof(Patches::Batch, places) == 6536,
              "the PTX declares this layout");

// A thread makes one change. The graph must not run without it, so a refusal traps.
constexpr const char* kPatchPtx = R"(
.version 8.4
.target sm_75
.address_size 64

.extern .func (.param .b32 status) cudaGraphKernelNodeSetParam(.param .b64 a, .param .b64 b, .param .b64 c, .param .b64 d);
.extern .func (.param .b32 status) cudaGraphKernelNodeSetGridDim(.param .b64 a, .param .align 4 .b8 b[12]);

.visible .entry ingot_patch(.param .align 8 .b8 batch[8168]) {
  .reg .pred p;
  .reg .b32 i, a, b, place;
  .reg .b64 first, at, node, value, wide;
  .local .align 8 .b8 held[8];
  .param .b64 which; .param .b64 offset; .param .b64 source; .param .b64 size;
  .param .align 4 .b8 grid[12]; .param .b32 status;
  mov.u32 i, %ctaid.x; mov.u32 a, %ntid.x; mov.u32 b, %tid.x; mad.lo.u32 i, i, a, b;
  ld.param.u32 a, [batch]; setp.ge.u32 p, i, a; @p ret;
  mov.u64 first, batch; mad.wide.u32 at, i, 8, first; ld.param.u64 node, [at+8]; ld.param.u64 value, [at+3272];
  mad.wide.u32 at, i, 4, first; ld.param.u32 place, [at+6536];
  setp.eq.u32 p, place, 0; @p bra GRID;
  st.local.u64 [held], value; mov.u64 at, held; cvta.local.u64 at, at;
  st.param.b64 [which], node; st.param.b64 [source], at;
  and.b32 a, place, 65535; cvt.u64.u32 wide, a; st.param.b64 [offset], wide;
  shr.u32 a, place, 16; cvt.u64.u32 wide, a; st.param.b64 [size], wide;
  call (status), cudaGraphKernelNodeSetParam, (which, offset, source, size);
  ld.param.b32 a, [status]; bra DONE;
GRID:
  mov.b64 {a, b}, value; and.b32 i, b, 65535; shr.u32 b, b, 16;
  st.param.b64 [which], node; st.param.b32 [grid], a; st.param.b32 [grid+4], i; st.param.b32 [grid+8], b;
  call (status), cudaGraphKernelNodeSetGridDim, (which, grid);
  ld.param.b32 a, [status];
DONE:
  setp.ne.u32 p, a, 0; @p trap;
  ret;
}
)";

} // namespace

void Patches::add(cuda::Handle node, std::size_t place, std::uint64_t value) {
  if (count_ == batches_.size() * Batch::kMost) {
    batches_.emplace_back();
  }
  Batch& batch = batches_[count_ / Batch::kMost];
  const std::size_t index = count_++ % Batch::kMost;
  batch.nodes[index] = node;
  batch.values[index] = value;
  batch.places[index] = static_cast<std::uint32_t>(place);
  batch.count = index + 1;
}

void Patches::apply(const PatchKernel& kernel, Stream stream) {
  for (Batch& batch : std::span(batches_).first((std::exchange(count_, 0) + Batch::kMost - 1) / Batch::kMost)) {
    kernel.launch(batch, stream);
  }
}

PatchKernel::PatchKernel(GpuDevice& device) : driver_(device.driver()), module_(device, driver_.module_unload) {
  driver_.check(driver_.module_load(module_.out(), kPatchPtx), "load the kernel that patches graphs");
  driver_.check(driver_.module_function(&function_, module_.get(), "ingot_patch"), "find kernel", "ingot_patch");
}

void PatchKernel::launch(Patches::Batch& batch, Stream stream) const {
  const auto blocks = static_cast<unsigned>((batch.count + kThreads - 1) / kThreads);
  const cuda::LaunchConfig config{{blocks, 1, 1}, {kThreads, 1, 1}, 0, stream};
  void* parameter = &batch;
  driver_.check(driver_.launch(&config, function_, &parameter, nullptr), "patch a graph");
}

} // namespace ingot::device
