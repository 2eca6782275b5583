#pragma once

#include <deque>

#include "batch/request.hpp"
#include "triton_backend/api.hpp"
#include "triton_backend/config.hpp"

namespace ingot::triton {

/// One of the server's requests, and its response. It stays where it is made.
///
/// A tensor that is on the instance's GPU stays there. Only one on another device, or in several pieces, goes through
/// the host.
class Exchange {
public:
  Exchange(TRITONBACKEND_Request* handle, const serve::Interface& interface, FirstAxis first, device::Id device)
      : handle_(handle), interface_(interface), first_(first), device_(device) {}
  Exchange(const Exchange&) = delete;
  Exchange& operator=(const Exchange&) = delete;
  ~Exchange() = default;

  /// Fills in the request for the batcher, or throws.
  void read();
  [[nodiscard]] batch::Request& request() { return request_; }
  [[nodiscard]] TRITONBACKEND_Request* handle() const { return handle_; }
  /// Its size in the server's batch.
  [[nodiscard]] std::uint64_t rows() const { return rows_; }
  /// Sends the outputs, or the request's error, and says which it was.
  bool respond() noexcept;

private:
  /// Memory of the server's.
  struct Buffer {
    std::byte* data;
    std::int64_t bytes;
    device::Id device;
  };

  serve::NamedTensor read_input(TRITONBACKEND_Input* input);
  [[nodiscard]] std::span<const std::int64_t> own_shape(std::string_view name,
                                                        std::span<const std::int64_t> shape) const;
  /// Nothing if the client did not ask for that output.
  std::optional<Buffer> add_output(std::size_t index, const ingot_tensor& output);
  void place(std::size_t index, ingot_tensor& output);

  TRITONBACKEND_Request* handle_;
  const serve::Interface& interface_;
  FirstAxis first_;
  device::Id device_;
  TRITONBACKEND_Response* response_ = nullptr;
  std::uint64_t rows_ = 1;
  std::vector<std::size_t> wanted_;
  std::vector<ingot_value> values_;
  std::deque<std::vector<std::byte>> copies_;
  std::vector<std::pair<Buffer, const std::byte*>> deferred_; ///< outputs on their way to another device
  batch::Request request_;
};

} // namespace ingot::triton
