#include "run/weight_copy.hpp"

#include <algorithm>
#include <cstring>

#include "device/cpu/cpu_device.hpp"

namespace ingot::run {
namespace {

constexpr std::int64_t kUploadBytes = std::int64_t{16} << 20;

} // namespace

device::Memory read_to_host(const FileTensor& tensor) {
  device::Memory memory(device::cpu_device(), static_cast<std::int64_t>(tensor.bytes));
  TensorReader(tensor).read({memory.data(), tensor.bytes});
  return memory;
}

bool is_all_zero(const FileTensor& tensor) {
  TensorReader reader(tensor);
  for (auto piece = reader.next(); !piece.empty(); piece = reader.next()) {
    if (piece[0] != std::byte{} || std::memcmp(piece.data(), piece.data() + 1, piece.size() - 1) != 0) {
      return false;
    }
  }
  return true;
}

bool same_bytes(device::Device& device, const device::Memory& a, const device::Memory& b, device::Stream stream) {
  std::string first(static_cast<std::size_t>(std::min(kUploadBytes, a.bytes())), '\0');
  std::string second = first;
  for (std::int64_t done = 0; done < a.bytes() && first == second; done += kUploadBytes) {
    const std::int64_t bytes = std::min(kUploadBytes, a.bytes() - done);
    device.copy({reinterpret_cast<std::byte*>(first.data()), a.data() + done, bytes}, stream);
    device.copy({reinterpret_cast<std::byte*>(second.data()), b.data() + done, bytes}, stream);
    device.synchronize(stream);
  }
  return first == second;
}

void Uploader::copy(const FileTensor& tensor, const device::View& to) {
  TensorReader reader(tensor);
  if (const std::int64_t bytes = std::min(kUploadBytes, to.elements() * to.item); piece_.bytes() < bytes) {
    piece_ = {};
    piece_ = device::Memory(device::cpu_device(), bytes);
  }
  copy_rows(reader, to);
}

void Uploader::copy(std::byte* from, const device::View& to) {
  transfer(device_, to, {from, true, to.item, to.sizes, device::row_major_strides(to.sizes)}, stream_);
}

void Uploader::copy_rows(TensorReader& reader, device::View to) {
  const std::int64_t bytes = to.elements() * to.item;
  if (bytes <= kUploadBytes) {
    reader.read({piece_.data(), static_cast<std::size_t>(bytes)});
    copy(piece_.data(), to);
    return;
  }
  const auto axis = static_cast<std::size_t>(
      std::ranges::find_if(to.sizes, [](std::int64_t size) { return size != 1; }) - to.sizes.begin());
  const std::int64_t rows = std::max<std::int64_t>(kUploadBytes / (bytes / to.sizes[axis]), 1);
  for (std::int64_t left = to.sizes[axis]; left > 0; left -= rows) {
    to.sizes[axis] = std::min(rows, left);
    copy_rows(reader, to);
    to.data += to.sizes[axis] * to.strides[axis] * to.item;
  }
}

} // namespace ingot::run
