#include "bridge/schema.hpp"

#include <algorithm>
#include <array>
#include <tuple>
#include <utility>

#include "base/error.hpp"

namespace ingot::bridge {
namespace {

constexpr auto kTypes = std::to_array<std::pair<std::string_view, Type>>({{"Tensor", Type::tensor},
                                                                          {"int", Type::integer},
                                                                          {"SymInt", Type::integer},
                                                                          {"float", Type::real},
                                                                          {"bool", Type::boolean},
                                                                          {"str", Type::string},
                                                                          {"ScalarType", Type::dtype},
                                                                          {"Layout", Type::layout},
                                                                          {"MemoryFormat", Type::memory_format},
                                                                          {"Device", Type::device}});

/// Takes the text up to the first of `stops` that is outside brackets and quotes, and drops that character.
std::string_view take(std::string_view& text, std::string_view stops) {
  std::size_t end = 0;
  char quote = 0;
  for (int depth = 0; end < text.size(); ++end) {
    const char c = text[end];
    if (quote != 0) {
      end += c == '\\' ? 1 : 0;
      quote = c == quote ? '\0' : quote;
    } else if (depth == 0 && stops.find(c) != std::string_view::npos) {
      break;
    } else if (c == '"' || c == '\'') {
      quote = c;
    } else {
      depth += static_cast<int>(c == '(' || c == '[') - static_cast<int>(c == ')' || c == ']');
    }
  }
  const std::string_view taken = text.substr(0, end);
  text.remove_prefix(std::min(end + 1, text.size()));
  return taken;
}

/// Such as "Tensor(a!)?[] name=None".
Parameter parse_parameter(std::string_view text) {
  const std::string_view type = take(text, " ");
  Parameter parameter{.name = std::string(take(text, "=")),
                      .type_name = std::string(type.substr(0, type.find_first_of("(?["))),
                      .alias = type.find('(') != std::string_view::npos};
  for (const auto& [name, known] : kTypes) {
    if (name == parameter.type_name) {
      parameter.type = known;
    }
  }
  std::copy_if(type.rbegin(), type.rend(), std::back_inserter(parameter.wrappers),
               [](char c) { return c == '?' || c == '['; });
  return parameter;
}

std::vector<Parameter> parse_list(std::string_view text) {
  std::vector<Parameter> parameters;
  while (!text.empty()) {
    std::string_view item = take(text, ",");
    item.remove_prefix(item.starts_with(' ') ? 1 : 0);
    if (item != "*") {
      parameters.push_back(parse_parameter(item));
    }
  }
  return parameters;
}

} // namespace

bool same_calls(const Schema& a, const Schema& b) {
  const auto kind = [](const Parameter& p) { return std::tie(p.type, p.wrappers, p.alias); };
  return std::ranges::equal(a.arguments, b.arguments, {}, &Parameter::name, &Parameter::name) &&
         std::ranges::equal(a.arguments, b.arguments, {}, kind, kind) &&
         std::ranges::equal(a.results, b.results, {}, kind, kind);
}

Schema parse_schema(std::string_view text) {
  constexpr std::string_view kArrow = " -> ";
  std::string_view rest = text;
  std::string_view overload = take(rest, "(");
  const std::string_view name = take(overload, ".");
  const std::string_view arguments = take(rest, ")");
  if (!rest.starts_with(kArrow)) {
    fail(Fault::package, "expected the op's schema in the package, got '", text, "'");
  }
  rest.remove_prefix(kArrow.size());
  if (rest.starts_with('(') && rest.ends_with(')')) {
    rest = rest.substr(1, rest.size() - 2);
  }
  return {std::string(name), std::string(overload), parse_list(arguments), parse_list(rest)};
}

} // namespace ingot::bridge
