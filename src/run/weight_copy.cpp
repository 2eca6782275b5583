#include "run/weight_copy.hpp"

#include <algorithm>
#include <atomic>
#include <cstring>
#include <future>

#include "base/interrupt.hpp"
#include "device/cpu/tile/program.hpp"

namespace ingot::run {
namespace {

constexpr std::int64_t kPieceBytes = std::int64_t{2} << 20;
// So many read from the page cache about as fast as PCIe 5 carries.
constexpr std::int64_t kMostReaders = 8;

/// Tensors that threads take in turn. The first failure stops them all.
class UploadQueue {
public:
  UploadQueue(device::Device& device, std::span<const Upload> uploads, device::Stream stream)
      : device_(device), uploads_(uploads), stream_(stream) {}

  /// `piece` is this thread's own, in pinned memory.
  void drain(std::byte* piece) {
    const device::Scope scope(device_);
    try {
      for (std::size_t index = next_++; index < uploads_.size() && !stopped_; index = next_++) {
        TensorReader reader(*uploads_[index].from);
        copy_rows(reader, uploads_[index].to, piece);
      }
    } catch (...) {
      stop();
      throw;
    }
  }

  void stop() { stopped_ = true; }

private:
  void copy_rows(TensorReader& reader, device::View to, std::byte* piece) {
    const std::int64_t bytes = to.elements() * to.item;
    if (bytes <= kPieceBytes) {
      const device::View from{piece, true, to.item, to.sizes, device::row_major_strides(to.sizes)};
      const bool in_place = bytes == 0 || (to.on_host && device::StridedCopy(to, from).contiguous());
      reader.read({in_place ? to.data : piece, static_cast<std::size_t>(bytes)});
      if (!in_place) {
        transfer(device_, to, from, stream_);
      }
      return;
    }
    const auto axis = static_cast<std::size_t>(
        std::ranges::find_if(to.sizes, [](std::int64_t size) { return size != 1; }) - to.sizes.begin());
    const std::int64_t rows = std::max<std::int64_t>(kPieceBytes / (bytes / to.sizes[axis]), 1);
    for (std::int64_t left = to.sizes[axis]; left > 0 && !stopped_; left -= rows) {
      to.sizes[axis] = std::min(rows, left);
      copy_rows(reader, to, piece);
      to.data += to.sizes[axis] * to.strides[axis] * to.item;
    }
  }

  device::Device& device_;
  std::span<const Upload> uploads_;
  device::Stream stream_;
  std::atomic<std::size_t> next_ = 0;
  std::atomic<bool> stopped_ = false;
};

} // namespace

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
  std::string first(static_cast<std::size_t>(std::min(kPieceBytes, a.bytes())), '\0');
  std::string second = first;
  for (std::int64_t done = 0; done < a.bytes() && first == second; done += kPieceBytes) {
    const std::int64_t bytes = std::min(kPieceBytes, a.bytes() - done);
    device.copy({reinterpret_cast<std::byte*>(first.data()), a.data() + done, bytes}, stream);
    device.copy({reinterpret_cast<std::byte*>(second.data()), b.data() + done, bytes}, stream);
    device.synchronize(stream);
  }
  return first == second;
}

void upload(device::Device& device, std::vector<Upload> uploads, device::Stream stream) {
  if (uploads.empty()) {
    return;
  }
  // A tensor's checksum is taken in order, by one thread. So the largest must not start last.
  std::ranges::stable_sort(uploads, std::greater(), [](const Upload& each) { return each.from->bytes; });
  std::int64_t total = 0;
  for (const Upload& each : uploads) {
    total += static_cast<std::int64_t>(each.from->bytes);
  }
  // To pin a piece takes as long as to read a few.
  const auto readers = std::min<std::int64_t>(
      {kMostReaders, tile::thread_count(), std::ssize(uploads), 1 + (total / (4 * kPieceBytes))});
  const device::Memory pieces = device::Memory::pinned(device, readers * std::min(kPieceBytes, total));

  UploadQueue queue(device, uploads, stream);
  std::vector<std::future<void>> others;
  try {
    for (std::int64_t i = 1; i < readers; ++i) {
      others.push_back(std::async(std::launch::async, &UploadQueue::drain, &queue, pieces.data() + (i * kPieceBytes)));
    }
    queue.drain(pieces.data());
    for (std::future<void>& other : others) {
      while (other.wait_until(std::chrono::system_clock::now() + kInterruptPeriod) != std::future_status::ready) {
        check_interrupt();
      }
      other.get();
    }
  } catch (...) {
    queue.stop();
    throw;
  }
}

} // namespace ingot::run
