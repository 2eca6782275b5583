#pragma once

#include <algorithm>
#include <memory>
#include <span>

#include "library/cudnn_api.hpp"

namespace ingot::library::dnn {

/// One of cuDNN's objects, all of which are made by setting attributes and then finalising.
class Descriptor {
public:
  Descriptor(const Api& api, int kind) : api_(&api), handle_(nullptr, api.destroy) {
    void* created = nullptr;
    accepted_ = api.create(kind, &created) == 0;
    handle_.reset(created);
  }

  [[nodiscard]] void* get() const { return handle_.get(); }

  template <class Value> Descriptor& set_all(int attribute, int type, std::span<const Value> values) {
    const auto* data = static_cast<const void*>(values.data());
    accepted_ = accepted_ && api_->set(get(), attribute, type, std::ssize(values), data) == 0;
    return *this;
  }
  template <class Value> Descriptor& set(int attribute, int type, Value value) {
    return set_all(attribute, type, std::span<const Value>(&value, 1));
  }
  Descriptor& set(int attribute, std::span<const std::int64_t> values) {
    return set_all(attribute, kTypeInt64, values);
  }
  Descriptor& set(int attribute, const Descriptor& other) { return set(attribute, kTypeDescriptor, other.get()); }

  /// False when the library refused this or an earlier request. It does so for all that it does not support.
  [[nodiscard]] bool finalize() { return accepted_ && api_->finalize(get()) == 0; }

  /// Fills the start of `values`, and gives that part.
  template <class Value> std::span<Value> read(int attribute, int type, std::span<Value> values) const {
    std::int64_t count = 0;
    const bool found =
        api_->get(get(), attribute, type, std::ssize(values), &count, static_cast<void*>(values.data())) == 0;
    return values.first(found ? std::min(static_cast<std::size_t>(count), values.size()) : 0);
  }

private:
  const Api* api_;
  std::unique_ptr<void, int (*)(void*)> handle_;
  bool accepted_;
};

} // namespace ingot::library::dnn
