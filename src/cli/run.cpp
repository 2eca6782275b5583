#include <cstdlib>
#include <cstring>

#include "base/error.hpp"
#include "cli/call.hpp"
#include "cli/destination.hpp"
#include "package/write.hpp"

namespace ingot::cli {
namespace {

/// Fills in the tensor's dtype and sizes, and returns its bytes. A scalar becomes a tensor with no axes.
std::vector<std::byte> download(const ingot_value& value, StoredTensor& stored) {
  if (value.kind == INGOT_TENSOR) {
    const ingot_tensor& tensor = value.as.tensor;
    stored.dtype = dtype_from_dlpack(tensor.dtype.code, tensor.dtype.bits).value();
    stored.sizes.assign(tensor.shape, tensor.shape + tensor.ndim);
    return to_host(tensor);
  }
  stored.dtype = value.kind == INGOT_FLOAT ? DType::float64 : value.kind == INGOT_INT ? DType::int64 : DType::boolean;
  std::vector<std::byte> bytes(static_cast<std::size_t>(size_of(stored.dtype)));
  std::memcpy(bytes.data(), &value.as, bytes.size());
  return bytes;
}

} // namespace

void run(const Options& options) {
  if (options.outputs.empty()) {
    fail(Fault::argument, "run needs --outputs");
  }
  check_destination("--outputs", options.outputs, FileKind::outputs, options);
  // A single call needs one of the driver's queues. Its other seven would take most of the time to start and to exit.
  ::setenv("CUDA_DEVICE_MAX_CONNECTIONS", "1", 0); // NOLINT(concurrency-mt-unsafe): there is no other thread yet
  // Nor does a graph repay its building.
  Options once = options;
  once.no_graphs = true;
  const Model model = load_model(once);
  Call call(model, options);
  call.run();

  std::vector<std::vector<std::byte>> bytes;
  std::vector<StoredTensor> outputs;
  const auto add = [&](std::string name, const ingot_value& value) {
    StoredTensor stored{.name = std::move(name)};
    stored.bytes = bytes.emplace_back(download(value, stored));
    outputs.push_back(std::move(stored));
  };
  for (const ingot_value& value : call.results().values()) {
    add(concat("output", outputs.size()), value);
  }
  for (const auto& [name, value] : call.written_inputs()) {
    add(concat(kWrittenPrefix, name), value);
  }
  check_destination("--outputs", options.outputs, FileKind::outputs, options);
  write_safetensors(options.outputs, std::move(outputs));
}

} // namespace ingot::cli
