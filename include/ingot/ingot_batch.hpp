// Owning types and exceptions over ingot_batch.h, whose contracts hold here too. Header-only C++20.
#pragma once

#include <ingot/ingot.hpp>
#include <ingot/ingot_batch.h>

namespace ingot {
inline namespace v1 {

class Reply {
public:
  Reply() {
    ingot_reply* reply = nullptr;
    check(ingot_reply_create(&reply));
    handle_.reset(reply);
  }
  [[nodiscard]] ingot_reply* get() const { return handle_.get(); }
  [[nodiscard]] std::span<const ingot_value> values() const {
    return {ingot_reply_values(get()), ingot_reply_count(get())};
  }
  /// The elements of an output that is a tensor.
  template <class Element> [[nodiscard]] std::span<const Element> elements(std::size_t index) const {
    if (index >= values().size() || values()[index].kind != INGOT_TENSOR) {
      throw Exception(INGOT_ERROR_ARGUMENT, ("reply: output " + std::to_string(index) + " is no tensor").c_str());
    }
    const ingot_tensor& tensor = values()[index].as.tensor;
    return {static_cast<const Element*>(tensor.data), byte_size(tensor) / sizeof(Element)};
  }

private:
  struct Destroy {
    void operator()(ingot_reply* reply) const { ingot_reply_destroy(reply); }
  };
  std::unique_ptr<ingot_reply, Destroy> handle_;
};

class Batcher {
public:
  explicit Batcher(const Model& model, std::size_t entry = 0, ingot_batcher_options options = {}) {
    options.struct_size = sizeof(options);
    ingot_batcher* batcher = nullptr;
    check(ingot_batcher_create(model.get(), entry, &options, &batcher));
    handle_.reset(batcher);
  }

  void call(std::span<const ingot_value> inputs, Reply& reply) const {
    check(ingot_batcher_call(handle_.get(), inputs.data(), inputs.size(), reply.get()));
  }
  [[nodiscard]] ingot_batcher_stats stats() const {
    auto stats = sized<ingot_batcher_stats>();
    check(ingot_batcher_describe(handle_.get(), &stats));
    return stats;
  }

private:
  struct Destroy {
    void operator()(ingot_batcher* batcher) const { ingot_batcher_destroy(batcher); }
  };
  std::unique_ptr<ingot_batcher, Destroy> handle_;
};

} // namespace v1
} // namespace ingot
