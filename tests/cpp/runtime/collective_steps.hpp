#pragma once

// Writes collective steps by hand.

#include "runtime/fixture.hpp"

namespace ingot::test {

struct Pair {
  Ref send;
  Ref receive;
  E count;
  std::string dtype = "int32";
};

inline const std::string kSum = "'kind': 'all_reduce', 'reduction': 'sum'";

/// With a `factor`, that is the last operand.
inline std::string collective(VariantBuilder& v, const std::string& fields, const std::vector<Pair>& pairs,
                              int communicator = 0, const Ref* factor = nullptr) {
  Texts operands;
  Texts transfers;
  for (const Pair& pair : pairs) {
    transfers.push_back(concat("{'dtype': '", pair.dtype, "', 'send': ", operands.size(),
                               ", 'receive': ", operands.size() + 1, ", 'count': ", v.id(pair.count), "}"));
    operands.insert(operands.end(), {v.operand(pair.send, "r"), v.operand(pair.receive, "rw")});
  }
  const std::string more = factor != nullptr ? concat(", 'factor': {'operand': ", operands.size(), "}") : "";
  if (factor != nullptr) {
    operands.push_back(v.operand(*factor, "r"));
  }
  return v.step("collective", operands,
                concat(fields, ", 'communicator': ", communicator, ", 'transfers': ", join(transfers), more));
}

/// Its communicators are "world", and "own", whose groups have one rank each.
inline PackageBuilder among(int ranks, const VariantBuilder& variant) {
  Texts all;
  Texts each;
  for (int rank = 0; rank < ranks; ++rank) {
    each.push_back(join({all.emplace_back(concat(rank))}));
  }
  PackageBuilder package;
  package.plan_fields = concat("'world': {'size': ", ranks, ", 'communicators': [{'name': 'world', 'groups': [",
                               join(all), "]}, {'name': 'own', 'groups': ", join(each), "}]}, ");
  package.entry("forward", {variant});
  return package;
}

} // namespace ingot::test
