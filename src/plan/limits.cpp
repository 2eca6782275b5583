#include "plan/limits.hpp"

#include <array>

#include "plan/fields.hpp"

namespace ingot {

void check_list_lengths(std::string_view plan) {
  enum class List : std::uint8_t { other, steps, exprs };
  std::array<List, kMaxJsonDepth + 1> open{};
  std::size_t depth = 0;
  std::size_t steps = 0;
  std::size_t exprs = 0;
  std::string_view key;
  // Commas alone are counted, which is never too many: the reader has the last word on a plan at the very limit.
  for (std::size_t at = 0; at < plan.size(); ++at) {
    const char c = plan[at];
    if (c == '"') {
      const std::size_t begin = ++at;
      for (; at < plan.size() && plan[at] != '"'; ++at) {
        at += plan[at] == '\\' ? 1 : 0;
      }
      key = plan.substr(begin, at - begin);
    } else if (c == '[' || c == '{') {
      if (++depth == open.size()) {
        return;
      }
      const bool of_steps = key == "steps" || key == "then" || key == "else" || key == "test" || key == "body";
      const List list = of_steps ? List::steps : key == "exprs" ? List::exprs : List::other;
      open[depth] = c == '[' ? list : List::other;
      steps = key == "steps" ? 0 : steps;
      exprs = key == "exprs" ? 0 : exprs;
      key = {};
    } else if ((c == ']' || c == '}') && depth > 0) {
      --depth;
    } else if (c == ',') {
      key = {};
      if (open[depth] == List::steps && ++steps >= kMaxSteps) {
        fail(Fault::package, "plan: a variant has more than ", kMaxSteps, " steps");
      }
      if (open[depth] == List::exprs && ++exprs >= kMaxExprs) {
        fail(Fault::package, "plan: a variant has more than ", kMaxExprs, " expressions");
      }
    }
  }
}

} // namespace ingot
