#pragma once

// Checks of what a C caller passes: pointers, and structs that carry their size.

#include <algorithm>
#include <cstring>
#include <span>

#include "base/error.hpp"

namespace ingot::api {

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
