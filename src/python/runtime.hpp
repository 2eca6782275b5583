#pragma once

#include <ingot/ingot.hpp>

#include <exception>
#include <string>
#include <vector>

#include "python/arrays.hpp"

namespace ingot::python {

/// ingot._core.Runtime: a loaded package. Calls into the engine are made without the GIL, since they may wait for a
/// call in another thread that needs it.
class Runtime {
public:
  /// `host` is a weak reference to an ingot._host.HostFunctions.
  Runtime(const std::string& path, const ingot_load_options& options, nb::object host);
  Runtime(const Runtime&) = delete;
  Runtime& operator=(const Runtime&) = delete;
  ~Runtime() = default;

  [[nodiscard]] const Model& model() const { return model_; }
  [[nodiscard]] ingot_device device() const { return device_; }
  [[nodiscard]] Libraries& libraries() { return libraries_; }
  /// Whether the model's own sequence of seeds was asked for.
  [[nodiscard]] bool seeded() const { return seeded_; }

  void seed(std::uint64_t seed);
  void update_weights(const nb::dict& arrays, const State* state);
  [[nodiscard]] nb::dict read_state(const State* state) const;
  /// What a call promises in ingot_call_options: the user's word, or else whether Python has no other thread.
  [[nodiscard]] bool sole_thread() const;
  void set_sole_thread(std::optional<bool> sole) { sole_thread_ = sole; }

private:
  static const char* call_host(void* runtime, const ingot_host_call* call);

  Model model_;
  ingot_device device_;
  Libraries libraries_;
  nb::object host_;
  bool seeded_ = false;
  std::optional<bool> sole_thread_;
};

/// What the engine's callbacks need of the Python call that this thread is in.
class ActiveCall {
public:
  explicit ActiveCall(const Library& library) : library_(&library), outer_(std::exchange(current_, this)) {}
  ActiveCall(const ActiveCall&) = delete;
  ActiveCall& operator=(const ActiveCall&) = delete;
  ~ActiveCall() { current_ = outer_; }

  /// Null outside a call.
  static ActiveCall* current() { return current_; }
  /// The library whose arrays the call returns.
  [[nodiscard]] const Library& library() const { return *library_; }

  /// No exception may pass through the engine, so a callback leaves it here. Call from a catch block.
  void keep_exception() { thrown_ = std::current_exception(); }
  void rethrow() const {
    if (thrown_) {
      std::rethrow_exception(thrown_);
    }
  }

private:
  static inline thread_local ActiveCall* current_ = nullptr;
  const Library* library_;
  ActiveCall* outer_;
  std::exception_ptr thrown_;
};

constexpr bool is_on(const ingot_tensor& tensor, ingot_device device) {
  return tensor.device.type == device.type && tensor.device.index == device.index;
}

} // namespace ingot::python
