#include "package/npy.hpp"

#include <algorithm>
#include <charconv>
#include <cstring>
#include <optional>
#include <string_view>

#include "base/error.hpp"
#include "base/shape.hpp"

namespace ingot {
namespace {

constexpr std::string_view kNpyMagic = "\x93NUMPY";

/// Reads the header, a Python literal such as {'descr': '<f4', 'fortran_order': False, 'shape': (2, 3), }.
class NpyHeader {
public:
  explicit NpyHeader(std::string_view text) : rest_(text) {
    expect("{");
    while (!accept("}")) {
      read_member();
      if (!accept(",")) {
        expect("}");
        break;
      }
    }
    skip_spaces();
    if (!rest_.empty()) {
      refuse("its end");
    }
    if (!descr || !fortran_order || !shape) {
      fail(Fault::input, "the header is damaged: expected 'descr', 'fortran_order' and 'shape' in it");
    }
  }

  std::optional<std::string_view> descr;
  std::optional<bool> fortran_order;
  std::optional<std::vector<std::int64_t>> shape;

private:
  [[noreturn]] void refuse(std::string_view expected) const {
    fail(Fault::input, "the header is damaged: expected ", expected, ", got '", rest_.substr(0, 20), "'");
  }

  void skip_spaces() { rest_.remove_prefix(std::min(rest_.find_first_not_of(" \t\r\n"), rest_.size())); }

  bool accept(std::string_view token) {
    skip_spaces();
    const bool found = rest_.starts_with(token);
    rest_.remove_prefix(found ? token.size() : 0);
    return found;
  }

  void expect(std::string_view token) {
    if (!accept(token)) {
      refuse(token);
    }
  }

  std::string_view string() {
    skip_spaces();
    const bool quoted = rest_.starts_with('\'') || rest_.starts_with('"');
    const std::size_t end = quoted ? rest_.find(rest_.front(), 1) : std::string_view::npos;
    if (end == std::string_view::npos) {
      refuse("a string");
    }
    const std::string_view text = rest_.substr(1, end - 1);
    rest_.remove_prefix(end + 1);
    return text;
  }

  std::vector<std::int64_t> sizes() {
    std::vector<std::int64_t> found;
    expect("(");
    while (!accept(")")) {
      std::int64_t size = 0;
      const auto [end, error] = std::from_chars(rest_.data(), rest_.data() + rest_.size(), size);
      if (error != std::errc() || size < 0 || found.size() == kMaxAxes) {
        refuse(concat("up to ", kMaxAxes, " sizes"));
      }
      found.push_back(size);
      rest_.remove_prefix(static_cast<std::size_t>(end - rest_.data()));
      accept("L"); // Python 2's long integers
      if (!accept(",")) {
        expect(")");
        break;
      }
    }
    return found;
  }

  void read_member() {
    const std::string_view key = string();
    expect(":");
    if (key == "descr" && !descr) {
      if (accept("[")) {
        fail(Fault::input, "expected an array of numbers, got a structured one");
      }
      descr = string();
    } else if (key == "fortran_order" && !fortran_order) {
      fortran_order = accept("True");
      if (!*fortran_order && !accept("False")) {
        refuse("True or False");
      }
    } else if (key == "shape" && !shape) {
      shape = sizes();
    } else {
      fail(Fault::input, "the header is damaged: the key '", key.substr(0, 20), "' is unknown or repeated");
    }
  }

  std::string_view rest_;
};

/// From a type string such as "<f4": a byte order, a kind and a size.
DType npy_dtype(std::string_view descr) {
  const std::string_view code = descr.substr(descr.find_first_of("<>|=") == 0 ? 1 : 0);
  constexpr std::array<std::pair<std::string_view, DType>, 13> kCodes{{{"b1", DType::boolean},
                                                                       {"i1", DType::int8},
                                                                       {"i2", DType::int16},
                                                                       {"i4", DType::int32},
                                                                       {"i8", DType::int64},
                                                                       {"u1", DType::uint8},
                                                                       {"u2", DType::uint16},
                                                                       {"u4", DType::uint32},
                                                                       {"u8", DType::uint64},
                                                                       {"f2", DType::float16},
                                                                       {"f4", DType::float32},
                                                                       {"f8", DType::float64},
                                                                       {"c8", DType::complex64}}};
  for (const auto& [known, dtype] : kCodes) {
    if (code == known) {
      return dtype;
    }
  }
  if (code == "V2" || code == "V1" || code == "f1") {
    fail(Fault::input, "the dtype '", descr,
         "' does not say what its numbers are, as when NumPy saves bfloat16 or float8: use a safetensors file");
  }
  fail(Fault::input, "expected a dtype of bool, an integer, float16 to float64 or complex64, got '",
       descr.substr(0, 20), "'", code.starts_with('O') ? ", which holds pickled Python objects" : "");
}

/// `from` has its first axis innermost.
void to_row_major(std::span<const std::byte> from, NpyArray& to) {
  const auto item = static_cast<std::size_t>(size_of(to.dtype));
  const std::vector<std::int64_t> strides = dense_strides(to.sizes);
  std::vector<std::int64_t> index(to.sizes.size());
  std::int64_t place = 0;
  to.bytes.resize(from.size());
  for (std::size_t at = 0; at < from.size(); at += item) {
    std::memcpy(&to.bytes[static_cast<std::size_t>(place) * item], &from[at], item);
    for (std::size_t axis = 0; axis < index.size(); ++axis) {
      if (++index[axis] < to.sizes[axis]) {
        place += strides[axis];
        break;
      }
      place -= (to.sizes[axis] - 1) * strides[axis];
      index[axis] = 0;
    }
  }
}

} // namespace

bool is_npy(std::span<const std::byte> file) {
  return file.size() >= kNpyMagic.size() && std::memcmp(file.data(), kNpyMagic.data(), kNpyMagic.size()) == 0;
}

NpyArray read_npy(std::span<const std::byte> file) {
  const auto take = [&](std::size_t count) {
    if (count > file.size()) {
      fail(Fault::input, "the file is truncated: it ends inside its header");
    }
    const std::span<const std::byte> part = file.first(count);
    file = file.subspan(count);
    return part;
  };
  if (!is_npy(file)) {
    fail(Fault::input, "this is not a .npy file");
  }
  const std::span<const std::byte> version = take(kNpyMagic.size() + 2).last(2);
  const int major = std::to_integer<int>(version[0]);
  if (major < 1 || major > 3 || version[1] != std::byte{0}) {
    fail(Fault::input, "expected .npy version 1.0, 2.0 or 3.0, got ", major, '.', std::to_integer<int>(version[1]));
  }
  std::uint32_t length = 0;
  const std::span<const std::byte> length_bytes = take(major == 1 ? 2 : 4);
  std::memcpy(&length, length_bytes.data(), length_bytes.size());
  const NpyHeader header({reinterpret_cast<const char*>(take(length).data()), length});

  NpyArray array{npy_dtype(*header.descr), *header.shape, {}};
  const std::optional<std::int64_t> bytes = dense_bytes(array.dtype, array.sizes);
  if (!bytes) {
    fail(Fault::input, "the header is damaged: the sizes ", print_shape(array.sizes), " overflow");
  }
  if (*bytes != std::ssize(file)) {
    fail(Fault::input, *bytes > std::ssize(file) ? "the file is truncated" : "the file holds more than one array",
         ": expected ", *bytes, " bytes of ", array.dtype, print_shape(array.sizes), ", got ", file.size());
  }
  if (*header.fortran_order) {
    to_row_major(file, array);
  } else {
    array.bytes.assign(file.begin(), file.end());
  }
  if (header.descr->starts_with('>')) {
    const std::int64_t word = array.dtype == DType::complex64 ? 4 : size_of(array.dtype);
    for (auto at = array.bytes.begin(); at != array.bytes.end(); at += word) {
      std::reverse(at, at + word);
    }
  }
  return array;
}

} // namespace ingot
