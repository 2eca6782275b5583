#pragma once

// Between Python's nested arguments and results and a plan's flat inputs and outputs. All of it needs the GIL.

#include <nanobind/nanobind.h>

#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "base/json.hpp"

namespace ingot::python {

namespace nb = nanobind;

/// A tree of the package format.
class Tree {
public:
  /// Throws Fault::package for a malformed tree, or a leaf that is not below `leaf_count`. Messages about a value call
  /// it `path`.
  Tree(const Json& json, std::size_t leaf_count, std::string path);

  /// Puts each part of `value` in its place in `leaves`. Throws Fault::input when it has another structure.
  void flatten(nb::handle value, std::span<nb::object> leaves) const {
    if (kind_ == Kind::leaf) {
      leaves[leaf_] = nb::borrow(value);
    } else {
      flatten_node(value, leaves);
    }
  }
  /// `bound` has the call's objects, as Signature::objects gives them.
  [[nodiscard]] nb::object build(std::span<const nb::object> leaves, std::span<const nb::object> bound) const;
  /// Appends the indices of the leaves, in order.
  void list_leaves(std::vector<std::size_t>& indices) const;

private:
  enum class Kind : std::uint8_t { leaf, constant, tuple, list, dict, object, instance, argument };

  void flatten_node(nb::handle value, std::span<nb::object> leaves) const;
  void flatten_sequence(nb::handle value, std::span<nb::object> leaves) const;
  void flatten_mapping(nb::handle value, std::span<nb::object> leaves) const;
  void flatten_fields(nb::handle value, std::span<nb::object> leaves) const;
  void flatten_instance(nb::handle value, std::span<nb::object> leaves) const;

  Kind kind_ = Kind::leaf;
  bool ordered_ = false; ///< the model iterates over this dict
  std::size_t leaf_ = 0; ///< an instance's place comes after the leaves; an argument's is its number
  std::string path_;
  nb::object value_; ///< a constant, or what makes an object from a tuple of its fields
  std::vector<nb::object> keys_;
  std::vector<Tree> children_;
};

/// An entry's parameters.
class Signature {
public:
  /// `json` is the entry's `signature`. When that is null, each input is a parameter.
  Signature(std::string entry, std::string_view json, std::span<const char* const> inputs);

  /// Fills `leaves`, which start out invalid and stay so for a None. Throws Fault::input for a call that does not fit.
  void bind(const nb::args& args, const nb::kwargs& kwargs, std::span<nb::object> leaves) const;
  /// How many places bind() needs: one for each input, and then one for each instance among the arguments.
  [[nodiscard]] std::size_t size() const { return input_count_ + object_count_; }
  [[nodiscard]] std::span<const nb::object> objects(std::span<const nb::object> leaves) const {
    return leaves.subspan(input_count_);
  }

private:
  struct Parameter {
    nb::object name;
    bool positional = true;
    bool keyword = true;
    bool required = true;
    Tree tree;
    std::vector<std::pair<std::size_t, nb::object>> defaults; ///< a leaf and its value
  };

  [[noreturn]] void reject_keywords(const nb::kwargs& kwargs) const;
  [[nodiscard]] std::string describe() const;

  std::string entry_;
  std::vector<Parameter> parameters_;
  std::size_t positional_count_ = 0;
  std::size_t input_count_;
  std::size_t object_count_ = 0;
};

} // namespace ingot::python
