// Ingot's C++ API: owning types and exceptions over ingot.h, whose contracts hold here too. Header-only C++20.
#pragma once

#include <ingot/ingot.h>
#include <ingot/ingot_dist.h>

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <stdexcept>
#include <string>
#include <vector>

namespace ingot {
// Keeps these types' symbols apart from the library's own, and from those of any later revision.
inline namespace v1 {

class Exception : public std::runtime_error {
public:
  Exception(ingot_status status, const char* message) : std::runtime_error(message), status_(status) {}
  [[nodiscard]] ingot_status status() const { return status_; }

private:
  ingot_status status_;
};

inline void check(ingot_status status) {
  if (status != INGOT_OK) {
    throw Exception(status, ingot_last_error());
  }
}

// A zeroed options or info struct that knows its size.
template <class Struct> Struct sized() {
  Struct value{};
  value.struct_size = sizeof(Struct);
  return value;
}

inline constexpr ingot_device host{INGOT_DEVICE_CPU, 0};
inline constexpr ingot_dtype boolean{INGOT_DTYPE_BOOL, 8, 1};
inline constexpr ingot_dtype uint8{INGOT_DTYPE_UINT, 8, 1};
inline constexpr ingot_dtype int32{INGOT_DTYPE_INT, 32, 1};
inline constexpr ingot_dtype int64{INGOT_DTYPE_INT, 64, 1};
inline constexpr ingot_dtype float16{INGOT_DTYPE_FLOAT, 16, 1};
inline constexpr ingot_dtype bfloat16{INGOT_DTYPE_BFLOAT, 16, 1};
inline constexpr ingot_dtype float32{INGOT_DTYPE_FLOAT, 32, 1};
inline constexpr ingot_dtype float64{INGOT_DTYPE_FLOAT, 64, 1};

// The bytes of a tensor's elements, without any gaps that its strides leave.
inline std::size_t byte_size(const ingot_tensor& tensor) {
  std::size_t bytes = tensor.dtype.bits / 8U;
  for (const std::int64_t size : std::span(tensor.shape, static_cast<std::size_t>(tensor.ndim))) {
    bytes *= static_cast<std::size_t>(size);
  }
  return bytes;
}

// A row-major tensor. It borrows both `data` and `shape`.
inline ingot_value tensor_value(void* data, ingot_device device, ingot_dtype dtype,
                                std::span<const std::int64_t> shape) {
  return {INGOT_TENSOR,
          {.tensor = {data, device, static_cast<std::int32_t>(shape.size()), dtype, shape.data(), nullptr, 0}}};
}
inline ingot_value int_value(std::int64_t value) { return {INGOT_INT, {.integer = value}}; }
inline ingot_value float_value(double value) { return {INGOT_FLOAT, {.real = value}}; }
inline ingot_value bool_value(bool value) { return {INGOT_BOOL, {.integer = value ? 1 : 0}}; }
inline ingot_value none_value() { return {}; }

class Stream {
public:
  explicit Stream(ingot_device device) : handle_(nullptr, {device}) {
    ingot_stream stream = nullptr;
    check(ingot_stream_create(device, &stream));
    handle_.reset(stream);
  }
  [[nodiscard]] ingot_stream get() const { return handle_.get(); }
  void synchronize() const { check(ingot_stream_synchronize(handle_.get_deleter().device, get())); }

private:
  struct Destroy {
    ingot_device device;
    void operator()(void* stream) const { ingot_stream_destroy(device, stream); }
  };
  std::unique_ptr<void, Destroy> handle_;
};

// Memory on a device.
class Memory {
public:
  Memory(ingot_device device, std::size_t bytes) : data_(nullptr, {device}), size_(bytes) {
    void* data = nullptr;
    check(ingot_memory_allocate(device, bytes, &data));
    data_.reset(data);
  }
  // A copy of bytes that are in host memory.
  Memory(ingot_device device, std::span<const std::byte> bytes) : Memory(device, bytes.size()) {
    check(ingot_memory_copy(device, data(), bytes.data(), bytes.size(), nullptr));
  }
  [[nodiscard]] void* data() const { return data_.get(); }
  [[nodiscard]] std::size_t size() const { return size_; }

private:
  struct Free {
    ingot_device device;
    void operator()(void* data) const { ingot_memory_free(device, data); }
  };
  std::unique_ptr<void, Free> data_;
  std::size_t size_;
};

// Page-locked host memory, whose copies to and from a device run beside the host and other streams.
class PinnedMemory {
public:
  PinnedMemory(ingot_device device, std::size_t bytes) : data_(nullptr, {device}), size_(bytes) {
    void* data = nullptr;
    check(ingot_pinned_allocate(device, bytes, &data));
    data_.reset(data);
  }
  [[nodiscard]] void* data() const { return data_.get(); }
  [[nodiscard]] std::size_t size() const { return size_; }

private:
  struct Free {
    ingot_device device;
    void operator()(void* data) const { ingot_pinned_free(device, data); }
  };
  std::unique_ptr<void, Free> data_;
  std::size_t size_;
};

// Copies a row-major tensor to the host, once the work queued on `stream` is done.
template <class Element = std::byte>
std::vector<Element> to_host(const ingot_tensor& tensor, ingot_stream stream = nullptr) {
  std::vector<Element> elements(byte_size(tensor) / sizeof(Element));
  const std::byte* from = static_cast<const std::byte*>(tensor.data) + tensor.byte_offset;
  check(ingot_memory_copy(tensor.device, elements.data(), from, elements.size() * sizeof(Element), stream));
  return elements;
}

class Results {
public:
  Results() {
    ingot_results* results = nullptr;
    check(ingot_results_create(&results));
    handle_.reset(results);
  }
  [[nodiscard]] ingot_results* get() const { return handle_.get(); }
  [[nodiscard]] std::size_t size() const { return ingot_results_count(get()); }
  [[nodiscard]] std::span<const ingot_value> values() const { return {ingot_results_values(get()), size()}; }
  [[nodiscard]] const ingot_value& operator[](std::size_t index) const { return values()[index]; }
  [[nodiscard]] const ingot_tensor& tensor(std::size_t index) const {
    if (index >= size() || values()[index].kind != INGOT_TENSOR) {
      throw Exception(INGOT_ERROR_ARGUMENT, ("results: output " + std::to_string(index) + " is no tensor").c_str());
    }
    return values()[index].as.tensor;
  }
  [[nodiscard]] std::size_t variant() const { return ingot_results_variant(get()); }
  [[nodiscard]] const char* tree() const { return ingot_results_tree(get()); }

private:
  struct Destroy {
    void operator()(ingot_results* results) const { ingot_results_destroy(results); }
  };
  std::unique_ptr<ingot_results, Destroy> handle_;
};

class State {
public:
  explicit State(ingot_model* model) {
    ingot_state* state = nullptr;
    check(ingot_state_create(model, &state));
    handle_.reset(state);
  }
  [[nodiscard]] ingot_state* get() const { return handle_.get(); }

private:
  struct Destroy {
    void operator()(ingot_state* state) const { ingot_state_destroy(state); }
  };
  std::unique_ptr<ingot_state, Destroy> handle_;
};

// One rank's end of a group that runs collectives. See ingot_dist.h.
class Communicator {
public:
  explicit Communicator(ingot_communicator_options options) {
    options.struct_size = sizeof(options);
    ingot_communicator* communicator = nullptr;
    check(ingot_communicator_create(&options, &communicator));
    handle_.reset(communicator);
  }
  [[nodiscard]] static ingot_nccl_id new_nccl_id() {
    ingot_nccl_id id{};
    check(ingot_nccl_id_create(&id));
    return id;
  }
  [[nodiscard]] ingot_communicator* get() const { return handle_.get(); }
  [[nodiscard]] bool failed() const { return ingot_communicator_check(get()) != INGOT_OK; }

private:
  struct Destroy {
    void operator()(ingot_communicator* communicator) const { ingot_communicator_destroy(communicator); }
  };
  std::unique_ptr<ingot_communicator, Destroy> handle_;
};

class Model {
public:
  explicit Model(const std::string& path, ingot_load_options options = {}) {
    options.struct_size = sizeof(options);
    ingot_model* model = nullptr;
    check(ingot_model_load(path.c_str(), &options, &model));
    handle_.reset(model);
  }
  [[nodiscard]] ingot_model* get() const { return handle_.get(); }

  [[nodiscard]] ingot_model_info info() const { return query<ingot_model_info>(ingot_model_describe); }
  [[nodiscard]] ingot_device device() const { return info().device; }
  [[nodiscard]] ingot_stats stats() const { return query<ingot_stats>(ingot_model_stats); }
  [[nodiscard]] ingot_entry_info entry(std::size_t index) const {
    return query<ingot_entry_info>(ingot_model_entry, index);
  }
  [[nodiscard]] ingot_weight_info weight(std::size_t index) const {
    return query<ingot_weight_info>(ingot_model_weight, index);
  }
  [[nodiscard]] std::size_t find_entry(const std::string& name) const {
    std::size_t index = 0;
    check(ingot_model_find_entry(get(), name.c_str(), &index));
    return index;
  }

  // Reuses `results` and its memory, so a warm call allocates nothing.
  void call(std::size_t entry, std::span<const ingot_value> inputs, Results& results,
            ingot_call_options options = {}) const {
    options.struct_size = sizeof(options);
    check(ingot_model_call(get(), entry, inputs.data(), inputs.size(), &options, results.get()));
  }
  // Calls the first entry.
  Results operator()(std::span<const ingot_value> inputs, const ingot_call_options& options = {}) const {
    Results results;
    call(0, inputs, results, options);
    return results;
  }

  [[nodiscard]] State new_state() const { return State(get()); }
  void reset_state(ingot_state* state = nullptr) const { check(ingot_state_reset(get(), state)); }
  void read(const std::string& name, const ingot_tensor& to, ingot_state* state = nullptr) const {
    check(ingot_state_read(get(), state, name.c_str(), &to));
  }

  [[nodiscard]] std::size_t communicator_count() const { return ingot_model_communicator_count(get()); }
  [[nodiscard]] ingot_communicator_info communicator(std::size_t index) const {
    return query<ingot_communicator_info>(ingot_model_communicator, index);
  }
  void connect(const std::string& name, const Communicator& communicator, std::uint64_t world_rank,
               std::uint64_t world_size) const {
    check(ingot_model_connect(get(), name.c_str(), communicator.get(), world_rank, world_size));
  }

  void seed(std::uint64_t seed) const { check(ingot_model_seed(get(), seed)); }
  void register_function(const std::string& name, ingot_host_function function, void* user = nullptr) const {
    check(ingot_model_register(get(), name.c_str(), function, user));
  }
  void update_weights(std::span<const char* const> names, std::span<const ingot_tensor> tensors,
                      ingot_stream stream = nullptr, ingot_state* state = nullptr) const {
    if (names.size() != tensors.size()) {
      throw Exception(INGOT_ERROR_ARGUMENT, "update_weights: expected one name for each tensor");
    }
    check(ingot_state_update_weights(get(), state, names.data(), tensors.data(), names.size(), stream));
  }
  void update_weights(const std::string& path, ingot_state* state = nullptr) const {
    const char* text = path.c_str();
    check(ingot_state_update_weights_from_files(get(), state, &text, 1));
  }
  void update_weights(std::span<const char* const> shards, ingot_state* state = nullptr) const {
    check(ingot_state_update_weights_from_files(get(), state, shards.data(), shards.size()));
  }

private:
  template <class Struct, class Function, class... Arguments>
  Struct query(Function function, Arguments... arguments) const {
    auto result = sized<Struct>();
    check(function(get(), arguments..., &result));
    return result;
  }

  struct Destroy {
    void operator()(ingot_model* model) const { ingot_model_destroy(model); }
  };
  std::unique_ptr<ingot_model, Destroy> handle_;
};

} // namespace v1
} // namespace ingot
