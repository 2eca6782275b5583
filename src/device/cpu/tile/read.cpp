#include <algorithm>
#include <string_view>

#include "base/error.hpp"
#include "device/cpu/tile/kernel.hpp"

namespace ingot::tile {
namespace {

constexpr std::string_view magic = "TILE";
constexpr uint64_t newest_version = 1;
constexpr int max_depth = 128;
constexpr size_t max_values = size_t{1} << 20;

class Reader {
public:
  explicit Reader(std::span<const std::byte> binary) : rest_(binary) {}

  Kernel read() {
    if (rest_.size() < magic.size() || text(magic.size()) != magic) {
      refuse("expected it to start with \"", magic, '"');
    }
    if (const uint64_t version = number(); version == 0 || version > newest_version) {
      refuse("expected a version from 1 to ", newest_version, ", found ", version);
    }
    for (size_t left = count(); left > 0; --left) {
      kernel_.strings.push_back(text(count()));
    }
    if (kernel_.strings.empty()) {
      refuse("expected the kernel's name, found no strings");
    }
    for (size_t left = count(); left > 0; --left) {
      types_.push_back(type());
    }
    kernel_.parameters = define(type_list());
    kernel_.body = body(0);
    if (!rest_.empty()) {
      refuse("found ", rest_.size(), " bytes after its end");
    }
    return std::move(kernel_);
  }

private:
  template <class... Parts> [[noreturn]] static void refuse(const Parts&... parts) {
    fail(Fault::package, "reading a tile program: ", parts...);
  }

  uint64_t number() {
    uint64_t value = 0;
    for (int shift = 0;; shift += 7) {
      if (rest_.empty()) {
        refuse("it is cut short");
      }
      const auto byte = std::to_integer<uint64_t>(rest_.front());
      rest_ = rest_.subspan(1);
      if (shift == 63 && byte > 1) {
        refuse("a number has more than 64 bits");
      }
      value |= (byte & 0x7f) << shift;
      if (byte < 0x80) {
        return value;
      }
    }
  }

  uint32_t below(size_t limit, const char* what) {
    const uint64_t value = number();
    if (value >= limit) {
      refuse("expected ", what, " below ", limit, ", found ", value);
    }
    return static_cast<uint32_t>(value);
  }

  // Each item of a list takes at least a byte, which bounds what a damaged count can allocate.
  size_t count() {
    const uint64_t value = number();
    if (value > std::min(rest_.size(), max_values)) {
      refuse("a list of ", value, " items is cut short or too long");
    }
    return value;
  }

  // Strings reach terminals through errors and prints, so they may not hold control characters.
  std::string text(size_t size) {
    std::string result(reinterpret_cast<const char*>(rest_.data()), size);
    rest_ = rest_.subspan(size);
    if (!std::ranges::all_of(result, [](char c) { return c >= ' ' && c <= '~'; })) {
      refuse("expected printable ASCII in a string");
    }
    return result;
  }

  Type type() {
    Type result;
    result.element = static_cast<Element>(below(static_cast<size_t>(Element::ptr) + 1, "an element type"));
    result.shape.rank = static_cast<int>(below(max_rank + 1, "a rank"));
    for (int axis = 0; axis < result.shape.rank; ++axis) {
      result.shape.bits[axis] = static_cast<uint8_t>(below(max_index_bits + 1, "the logarithm of a size"));
    }
    if (result.shape.shift(-1) > max_index_bits) {
      refuse("expected tiles of at most 2^", max_index_bits, " elements, found 2^", result.shape.shift(-1));
    }
    return result;
  }

  std::vector<Type> type_list() {
    std::vector<Type> list(count());
    for (Type& item : list) {
      item = types_[below(types_.size(), "a type")];
    }
    return list;
  }

  std::vector<uint32_t> define(const std::vector<Type>& types) {
    if (kernel_.values.size() + types.size() > max_values) {
      refuse("it has more than ", max_values, " values");
    }
    std::vector<uint32_t> values;
    for (const Type& item : types) {
      values.push_back(static_cast<uint32_t>(kernel_.values.size()));
      visible_.push_back(values.back());
      kernel_.values.push_back(item);
    }
    return values;
  }

  [[nodiscard]] std::vector<Type> parameter_types(const Instruction& owner) const {
    std::vector<Type> types;
    if (owner.opcode == Opcode::loop) {
      for (const uint32_t operand : owner.operands) {
        types.push_back(kernel_.values[operand]);
      }
    } else if (owner.opcode == Opcode::reduce || owner.opcode == Opcode::scan) {
      for (size_t index = 0; index < 2 * owner.operands.size(); ++index) {
        types.push_back({kernel_.values[owner.operands[index % owner.operands.size()]].element, {}});
      }
    }
    return types;
  }

  std::vector<Instruction> body(int depth) {
    if (depth > max_depth) {
      refuse("it nests more than ", max_depth, " bodies");
    }
    std::vector<Instruction> list;
    for (size_t left = count(); left > 0; --left) {
      list.push_back(instruction(depth));
    }
    return list;
  }

  Instruction instruction(int depth) {
    Instruction result;
    result.opcode = static_cast<Opcode>(below(static_cast<size_t>(Opcode::jump) + 1, "an opcode"));
    result.source = below(kernel_.strings.size(), "a string");
    const std::vector<Type> result_types = type_list();
    for (size_t left = count(); left > 0; --left) {
      result.operands.push_back(visible_[visible_.size() - 1 - below(visible_.size(), "a value")]);
    }
    for (size_t left = count(); left > 0; --left) {
      result.immediates.push_back(number());
    }
    constexpr std::array nesting{Opcode::reduce, Opcode::scan, Opcode::block, Opcode::loop, Opcode::when};
    if (std::ranges::find(nesting, result.opcode) != nesting.end()) {
      const size_t outside = visible_.size();
      result.parameters = define(parameter_types(result));
      result.body = body(depth + 1);
      visible_.resize(outside);
    }
    result.results = define(result_types);
    return result;
  }

  std::span<const std::byte> rest_;
  Kernel kernel_;
  std::vector<Type> types_;
  std::vector<uint32_t> visible_;
};

} // namespace

Kernel read(std::span<const std::byte> binary) { return Reader(binary).read(); }

} // namespace ingot::tile
