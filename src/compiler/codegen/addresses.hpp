#pragma once

#include <algorithm>
#include <functional>

#include "compiler/codegen/kernel.hpp"

namespace ingot::compiler {

/// Writes index expressions as Triton. What has no variable becomes a parameter, and what must fit in 32 bits for the
/// kernel to use those becomes a condition. Sums and products may wrap on the way to a result that fits.
class Addresses {
public:
  /// `variable` gives the text of a variable, by its number.
  Addresses(Parameters& parameters, std::function<std::string(int)> variable)
      : parameters_(parameters), variable_(std::move(variable)) {}

  std::string text(const Index& x);
  /// Whether `x`, which has a variable, is at least 0.
  std::string is_non_negative_text(const Index& x);
  /// Of 64 bits, for an `x` with no variable.
  std::string integer_text(const Index& x);
  void must_fit(const Index& x);

private:
  std::string fixed_text(const Index& x);
  std::string atom_text(const Atom& atom);

  Parameters& parameters_;
  std::function<std::string(int)> variable_;
};

/// The place of `item` among the items, at their end if it is new.
template <class Item> std::size_t place_in(std::vector<Item>& items, const Item& item) {
  const auto found = std::ranges::find(items, item);
  return found != items.end() ? found - items.begin() : (items.push_back(item), items.size() - 1);
}

} // namespace ingot::compiler
