#include "runtime/kernels.hpp"

#include <elf.h>

#include <cstring>
#include <map>
#include <vector>

#include "base/error.hpp"
#include "device/cpu/tile/kernel.hpp"

namespace ingot::test {
namespace {

using tile::Element;
using tile::Opcode;

/// Writes a tile program of scalars, in which every number fits one byte. A type's index is its element's.
class TileWriter {
public:
  TileWriter(const std::string& name, const std::vector<Element>& parameters) : values_(std::ssize(parameters)) {
    head_ = "TILE";
    head_ += {1, 3};
    for (const std::string& text : {name, std::string("add"), std::string("mul")}) {
      head_ += static_cast<char>(text.size()) + text;
    }
    head_ += static_cast<char>(static_cast<int>(Element::ptr) + 1);
    for (char element = 0; element <= static_cast<char>(Element::ptr); ++element) {
      head_ += {element, 0};
    }
    head_ += static_cast<char>(parameters.size());
    for (const Element element : parameters) {
      head_ += static_cast<char>(element);
    }
  }

  long emit(Opcode opcode, Element result, const std::vector<long>& operands, char immediate) {
    body_ += {static_cast<char>(opcode), 0, 1, static_cast<char>(result)};
    add_operands(operands);
    body_ += {1, immediate};
    return values_++;
  }
  long add(long a, long b) { return emit(Opcode::map, Element::i32, {a, b}, 1); }
  long mul(long a, long b) { return emit(Opcode::map, Element::i32, {a, b}, 2); }

  std::string finish_with_store(long pointer, long value) {
    const long always = emit(Opcode::constant, Element::i1, {}, 1);
    body_ += {static_cast<char>(Opcode::store), 0, 0};
    add_operands({pointer, always, value});
    body_ += {0, static_cast<char>(Opcode::jump), 0, 0};
    add_operands({});
    body_ += {1, 0};
    return head_ + count_ + body_;
  }

private:
  void add_operands(const std::vector<long>& operands) {
    ++count_;
    body_ += static_cast<char>(operands.size());
    for (const long operand : operands) {
      body_ += static_cast<char>(values_ - 1 - operand);
    }
  }

  std::string head_;
  std::string body_;
  char count_ = 0;
  long values_;
};

std::string ptx_header(int architecture) {
  return concat(".version 8.0\n.target sm_", architecture, "\n.address_size 64\n");
}

} // namespace

std::string combine_tile() {
  TileWriter w("combine", {Element::ptr, Element::ptr, Element::ptr, Element::i32, Element::i32});
  const long column = w.emit(Opcode::program_id, Element::i32, {}, 0);
  const long row = w.emit(Opcode::program_id, Element::i32, {}, 1);
  const long i = w.add(w.mul(row, w.emit(Opcode::program_count, Element::i32, {}, 0)), column);
  const long always = w.emit(Opcode::constant, Element::i1, {}, 1);
  const auto load = [&](long base) {
    return w.emit(Opcode::load, Element::i32, {w.emit(Opcode::offset, Element::ptr, {base, i}, 4), always, i}, 0);
  };
  const long scaled = w.mul(load(1), 3);
  const long value = w.add(scaled, load(2));
  return w.finish_with_store(w.emit(Opcode::offset, Element::ptr, {0, w.add(w.mul(row, 4), column)}, 4), value);
}

std::string store_tile(const std::string& type) {
  const std::map<std::string, Element> elements{
      {"u64", Element::i64}, {"f32", Element::f32}, {"f16", Element::f16}, {"bf16", Element::bf16}};
  return TileWriter("store", {Element::ptr, elements.at(type)}).finish_with_store(0, 1);
}

std::string combine_ptx(bool early, int shared) {
  const std::string through_shared =
      concat("st.volatile.shared.u32 [room+", shared - 4, "], x; ld.volatile.shared.u32 x, [room+", shared - 4, "];");
  return concat(ptx_header(early ? 90 : 75), R"(
.extern .shared .align 4 .b8 room[];
.visible .entry combine(.param .b64 p0, .param .b64 p1, .param .b64 p2, .param .b32 p3, .param .b32 p4) {
  .reg .pred p;
  .reg .b32 row, column, i, x, y, scale;
  .reg .b64 at;
  )",
                early ? "griddepcontrol.launch_dependents; griddepcontrol.wait;" : "", R"(
  mov.u32 i, %tid.x; setp.ne.u32 p, i, 0; @p ret;
  mov.u32 column, %ctaid.x; mov.u32 row, %ctaid.y; mov.u32 i, %nctaid.x; mad.lo.u32 i, row, i, column;
  ld.param.u64 at, [p1]; mad.wide.u32 at, i, 4, at; ld.global.u32 x, [at];
  ld.param.u64 at, [p2]; mad.wide.u32 at, i, 4, at; ld.global.u32 y, [at];
  ld.param.u32 scale, [p3]; mad.lo.u32 x, x, scale, y;
  )",
                shared != 0 ? through_shared : "", R"(
  ld.param.u32 i, [p4]; mad.lo.u32 i, row, i, column;
  ld.param.u64 at, [p0]; mad.wide.u32 at, i, 4, at; st.global.u32 [at], x;
  ret;
})");
}

std::string store_ptx(const std::string& type) {
  const std::string bits = ".b" + type.substr(type.size() - 2);
  return concat(ptx_header(75), ".visible .entry store(.param .b64 p0, .param ", bits, " p1) { .reg .b64 at; .reg ",
                bits, " x; ld.param.u64 at, [p0]; ld.param", bits, " x, [p1]; st.global", bits, " [at], x; ret; }");
}

std::string refuse_ptx() {
  return ptx_header(75) + R"(
.visible .entry refuse(.param .b64 p0, .param .b32 p1, .param .b64 p2) {
  .reg .pred p;
  .reg .b32 left;
  .reg .b64 at, report, code, value;
  ld.param.u64 at, [p0]; ld.param.u32 left, [p1]; ld.param.u64 report, [p2];
  setp.eq.u64 p, report, 0; @p ret;
next:
  setp.eq.u32 p, left, 0; @p ret;
  ld.global.s32 value, [at]; add.u64 at, at, 4; sub.u32 left, left, 1;
  setp.ge.s64 p, value, 0; @p bra next;
  mov.u64 code, 7; st.volatile.global.v2.u64 [report], {code, value};
})";
}

std::string geometry_ptx() {
  return ptx_header(90) + R"(
.visible .entry geometry(.param .b64 p0) {
  .reg .b32 bytes;
  .reg .b64 out;
  griddepcontrol.wait;
  ld.param.u64 out, [p0]; mov.u32 bytes, %dynamic_smem_size; st.global.u32 [out+24], bytes;
})";
}

std::string fetch_ptx() {
  return ptx_header(90) + R"(
.visible .entry fetch(.param .align 64 .b8 p0[128], .param .b64 p1) {
  .shared .align 128 .b8 box[64];
  .shared .align 8 .b64 done;
  .reg .pred p;
  .reg .b32 i, x, zero;
  .reg .b64 map, at;
  mov.u32 i, %tid.x; setp.ne.u32 p, i, 0; @p ret;
  mov.u64 map, p0; cvta.param.u64 map, map; mov.u32 zero, 0;
  mbarrier.init.shared.b64 [done], 1; fence.proxy.async;
  mbarrier.arrive.expect_tx.shared.b64 _, [done], 64;
  cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes [box], [map, {zero, zero}], [done];
WAIT:
  mbarrier.try_wait.parity.shared.b64 p, [done], 0; @!p bra WAIT;
COPY:
  mov.u32 x, box; mad.lo.u32 x, i, 4, x; ld.shared.u32 x, [x];
  ld.param.u64 at, [p1]; mad.wide.u32 at, i, 4, at; st.global.u32 [at], x;
  add.u32 i, i, 1; setp.lt.u32 p, i, 16; @p bra COPY;
  ret;
})";
}

std::string code_object(const std::string& name, const std::vector<int>& parameter_sizes, const std::string& ptx,
                        int wave_size) {
  // MessagePack, in which a short string, array or map has its length in its first byte.
  const auto head = [](int kind, std::size_t count) { return std::string(1, static_cast<char>(kind + count)); };
  const auto text = [&](const std::string& value) { return head(0xa0, value.size()) + value; };
  const auto argument = [&](int size, const char* kind) {
    return head(0x80, 2) + text(".size") + head(size, 0) + text(".value_kind") + text(kind);
  };
  std::string metadata = head(0x80, 1) + text("amdhsa.kernels") + head(0x90, 1) + head(0x80, 3) + text(".name") +
                         text(name) + text(".wavefront_size") + head(wave_size, 0) + text(".args") +
                         head(0x90, parameter_sizes.size() + 1);
  for (const int size : parameter_sizes) {
    metadata += argument(size, "by_value");
  }
  metadata += argument(4, "hidden_block_count_x");

  struct {
    Elf64_Ehdr file;
    Elf64_Phdr segment;
    Elf64_Nhdr note;
    std::array<char, 8> owner;
  } front{};
  constexpr std::size_t kNote = sizeof(front.file) + sizeof(front.segment);
  constexpr std::size_t kFront = kNote + sizeof(front.note) + sizeof(front.owner);
  front = {{.e_machine = 224, .e_entry = kFront + metadata.size(), .e_phoff = sizeof(front.file), .e_phnum = 1},
           {.p_type = PT_NOTE, .p_offset = kNote, .p_filesz = kFront - kNote + metadata.size()},
           {7, static_cast<Elf64_Word>(metadata.size()), 32},
           {"AMDGPU"}};
  std::memcpy(front.file.e_ident, ELFMAG, SELFMAG);
  return std::string(reinterpret_cast<const char*>(&front), kFront) + metadata + ptx;
}

} // namespace ingot::test
