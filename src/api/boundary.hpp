#pragma once

// Where C meets C++: handles, status codes and structs that carry their size.

#include <ingot/ingot.h>

#include <algorithm>
#include <cstring>
#include <memory>
#include <vector>

#include "base/error.hpp"
#include "run/model.hpp"

struct ingot_model {
  std::shared_ptr<ingot::run::Model> model;
  std::vector<std::vector<const char*>> input_names;
  std::vector<std::vector<std::uint8_t>> input_written;
};

struct ingot_state {
  std::shared_ptr<ingot::run::Model> model; ///< first, so that it is released last
  std::unique_ptr<ingot::run::State> state;
};

struct ingot_results {
  ingot::run::Results results;
};

namespace ingot::api {

/// Records the exception in flight as this thread's last error, after `operation` unless that is null.
ingot_status report(const char* operation) noexcept;

template <class Body> ingot_status guarded(const char* operation, Body body) noexcept {
  try {
    body();
    return INGOT_OK;
  } catch (...) {
    return report(operation);
  }
}

template <class Type> Type& required(Type* pointer, const char* name) {
  if (pointer == nullptr) {
    fail(Fault::argument, "expected `", name, "`, got a null pointer");
  }
  return *pointer;
}

template <class Type> std::span<Type> required(Type* items, std::size_t count, const char* name) {
  return {count == 0 ? items : &required(items, name), count};
}

template <class Struct> std::size_t size_of_struct(const Struct& given) {
  if (given.struct_size < sizeof(std::size_t) || given.struct_size > 4096) {
    fail(Fault::argument, "expected `struct_size` to be the struct's sizeof, got ", given.struct_size);
  }
  return given.struct_size;
}

/// The caller's options at this library's size. Fields that the caller lacks are zero; those that only it has must be.
template <class Struct> Struct read_options(const Struct* given) {
  Struct options{};
  if (given != nullptr) {
    const std::span bytes(reinterpret_cast<const std::byte*>(given), size_of_struct(*given));
    const std::size_t known = std::min(bytes.size(), sizeof(Struct));
    if (std::ranges::any_of(bytes.subspan(known), [](std::byte byte) { return byte != std::byte{}; })) {
      fail(Fault::argument, "an option is set that this version of Ingot does not have");
    }
    std::memcpy(&options, given, known);
  }
  return options;
}

/// Fills as much of the caller's struct as both sides know.
template <class Struct> void write_info(Struct* to, Struct info) {
  info.struct_size = size_of_struct(required(to, "info"));
  std::memcpy(to, &info, std::min(info.struct_size, sizeof(Struct)));
}

} // namespace ingot::api
