#include "run/match.hpp"

#include <algorithm>
#include <cmath>

#include "base/error.hpp"
#include "plan/print.hpp"
#include "run/tensor.hpp"

namespace ingot::run {
namespace {

std::string print_symbol(const Symbol& symbol, std::int64_t bits) {
  return symbol.is_float ? concat(std::bit_cast<double>(bits)) : concat(bits);
}

std::string print_value(const ingot_value& value) {
  switch (value.kind) {
  case INGOT_NONE:
    return "None";
  case INGOT_TENSOR:
    return "a tensor";
  case INGOT_INT:
    return concat("the int ", value.as.integer);
  case INGOT_FLOAT:
    return concat("the float ", value.as.real);
  case INGOT_BOOL:
    return value.as.integer != 0 ? "True" : "False";
  default:
    return concat("a value of kind ", value.kind);
  }
}

double real_of(const ingot_value& value) {
  return value.kind == INGOT_FLOAT ? value.as.real : static_cast<double>(value.as.integer);
}

std::int64_t integer_of(const ingot_value& value) {
  return value.kind == INGOT_BOOL ? std::int64_t{value.as.integer != 0} : value.as.integer;
}

/// For a tensor with the input's sizes. A stride that leads to no second element does not count.
bool has_strides(const ingot_tensor& tensor, const Input& wanted, const Values& values) {
  bool same = true;
  std::uint64_t row_major = 1;
  for (std::size_t axis = wanted.strides.size(); axis-- > 0;) {
    const std::int64_t size = tensor.shape[axis];
    if (size == 0) {
      return true;
    }
    const std::int64_t given = tensor.strides != nullptr ? tensor.strides[axis] : static_cast<std::int64_t>(row_major);
    same &= size == 1 || (values.valid(wanted.strides[axis]) && values.integer(wanted.strides[axis]) == given);
    row_major *= static_cast<std::uint64_t>(size);
  }
  return same;
}

class Matcher {
public:
  Matcher(const Program& program, device::Id device, std::span<const ingot_value> inputs, Bindings& bindings,
          Mismatch* mismatch, const PhaseValues* phase)
      : program_(program), variant_(program.variant), device_(device), inputs_(inputs), bindings_(bindings),
        values_(bindings.values()), mismatch_(mismatch), phase_(phase) {}

  bool run() {
    if (!each(inputs_.size(), &Matcher::check_kind) || !each(variant_.symbols.size(), &Matcher::set_symbol)) {
      return false;
    }
    bindings_.update();
    return each(inputs_.size(), &Matcher::check_sizes) && each(variant_.symbols.size(), &Matcher::check_range) &&
           each(variant_.guards.size(), &Matcher::check_guard) &&
           each(program_.exact_inputs.size(), &Matcher::check_strides);
  }

private:
  bool each(std::size_t count, bool (Matcher::*check)(std::size_t)) {
    for (std::size_t i = 0; i < count; ++i) {
      if (!(this->*check)(i)) {
        if (mismatch_ != nullptr) {
          mismatch_->progress = (sections_ << 32U) + i;
        }
        return false;
      }
    }
    ++sections_;
    return true;
  }

  /// `explain` runs only when a message is wanted.
  template <class Explain> bool refuse(std::size_t input, Explain explain) {
    if (mismatch_ != nullptr) {
      mismatch_->reason = concat("input '", program_.input_names[input], "': expected ", explain());
    }
    return false;
  }

  bool check_kind(std::size_t i) {
    const Input& wanted = variant_.inputs[i];
    const ingot_value& given = inputs_[i];
    const auto expect = [&](bool fits, const auto&... what) {
      return fits || refuse(i, [&] { return concat(what..., ", got ", print_value(given)); });
    };
    constexpr const char* kFixed = ", the only value that the package was exported for";
    switch (wanted.kind) {
    case ValueKind::tensor:
      return expect(given.kind == INGOT_TENSOR, "a tensor") && check_tensor(i, wanted, given.as.tensor);
    case ValueKind::integer:
      return expect(given.kind == INGOT_INT, "an int") &&
             (!wanted.int_value || expect(given.as.integer == *wanted.int_value, *wanted.int_value, kFixed));
    case ValueKind::boolean:
      return expect(given.kind == INGOT_BOOL, "a bool") &&
             (!wanted.int_value ||
              expect(integer_of(given) == *wanted.int_value, *wanted.int_value != 0 ? "True" : "False", kFixed));
    case ValueKind::real: {
      const auto same = [](double a, double b) {
        return (a == b && std::signbit(a) == std::signbit(b)) || (std::isnan(a) && std::isnan(b));
      };
      return expect(given.kind == INGOT_FLOAT || given.kind == INGOT_INT, "a float") &&
             (!wanted.float_value || expect(same(real_of(given), *wanted.float_value), *wanted.float_value, kFixed));
    }
    default:
      return expect(given.kind == INGOT_NONE, "None");
    }
  }

  bool check_tensor(std::size_t i, const Input& wanted, const ingot_tensor& tensor) {
    if (tensor.ndim < 0 || (tensor.ndim > 0 && tensor.shape == nullptr)) {
      return refuse(i, [&] { return concat("a tensor with a shape, got rank ", tensor.ndim, " and none"); });
    }
    if (std::cmp_not_equal(tensor.ndim, wanted.sizes.size())) {
      return refuse(i, [&] {
        return concat("rank ", wanted.sizes.size(), " with sizes ", print_sizes(variant_, wanted.sizes), ", got rank ",
                      tensor.ndim, " with sizes ", print_shape(sizes_of(tensor)));
      });
    }
    if (!has_dtype(tensor, wanted.dtype)) {
      return refuse(i, [&] { return concat("dtype ", wanted.dtype, ", got ", print(tensor.dtype)); });
    }
    if (!is_on(tensor, device_) && !(wanted.host && on_host(tensor))) {
      return refuse(i, [&] { return concat("device ", print(to_api(device_)), ", got ", print(tensor.device)); });
    }
    if (std::ranges::any_of(sizes_of(tensor), [](std::int64_t size) { return size < 0; })) {
      return refuse(i, [&] { return concat("sizes that are not negative, got ", print_shape(sizes_of(tensor))); });
    }
    if (tensor.data == nullptr && std::ranges::count(sizes_of(tensor), 0) == 0) {
      return refuse(i, [] { return "a tensor with data, got a null pointer"; });
    }
    return true;
  }

  bool set_symbol(std::size_t i) {
    const Symbol& symbol = variant_.symbols[i];
    if (symbol.source == Symbol::Source::size) {
      // A size that no value of the symbol gives fails with the other sizes.
      std::int64_t excess = 0;
      __builtin_sub_overflow(inputs_[symbol.input].as.tensor.shape[symbol.axis], symbol.offset, &excess);
      values_.set_symbol(i, symbol.scale == 1 ? excess : excess / symbol.scale);
    } else if (symbol.source == Symbol::Source::scalar) {
      const ingot_value& given = inputs_[symbol.input];
      values_.set_symbol(i, symbol.is_float ? std::bit_cast<std::int64_t>(real_of(given)) : integer_of(given));
    } else if (symbol.source == Symbol::Source::phase && variant_.phase) {
      values_.set_symbol(i, variant_.phase->value);
    } else if (symbol.source == Symbol::Source::count) {
      values_.set_symbol(i, phase_ != nullptr ? (*phase_)[1 + symbol.axis] : symbol.min.value_or(0));
      unknown_ |= phase_ != nullptr ? 0 : symbol_bit(i);
    }
    return true;
  }

  bool check_sizes(std::size_t i) {
    const std::vector<ExprId>& sizes = variant_.inputs[i].sizes;
    for (std::size_t axis = 0; axis < sizes.size(); ++axis) {
      const ingot_tensor& tensor = inputs_[i].as.tensor;
      if (!values_.valid(sizes[axis]) || values_.integer(sizes[axis]) != tensor.shape[axis]) {
        return refuse(i, [&] {
          return concat(
              "sizes ", print_sizes(variant_, sizes), print_symbols(variant_, values_, sizes[axis]), ", got ",
              print_shape(sizes_of(tensor)), ", which differs on axis ", axis,
              variant_.exprs.literal(sizes[axis]) ? "; a size is fixed unless export's dynamic_shapes names it" : "");
        });
      }
    }
    return true;
  }

  bool check_range(std::size_t i) {
    const Symbol& symbol = variant_.symbols[i];
    const bool is_size = symbol.source == Symbol::Source::size;
    const bool is_count = symbol.source == Symbol::Source::count;
    if ((!is_size && !is_count && symbol.source != Symbol::Source::scalar) || in_range(symbol, values_.symbol(i))) {
      return true;
    }
    if (is_count) {
      if (mismatch_ != nullptr) {
        mismatch_->reason = concat("expected ", print_range(symbol), ", but the state has ", values_.symbol(i));
      }
      return false;
    }
    return refuse(symbol.input, [&] {
      return concat(print_range(symbol), ", got ", symbol.name, " = ", print_symbol(symbol, values_.symbol(i)),
                    is_size ? concat(" from axis ", symbol.axis, " of sizes ",
                                     print_shape(sizes_of(inputs_[symbol.input].as.tensor)))
                            : "");
    });
  }

  bool check_guard(std::size_t i) {
    const Guard& guard = variant_.guards[i];
    if ((values_.valid(guard.condition) && values_.holds(guard.condition)) ||
        (variant_.exprs[guard.condition].symbols & unknown_) != 0) {
      return true;
    }
    if (mismatch_ != nullptr) {
      std::string names;
      for (std::size_t input = 0; input < inputs_.size(); ++input) {
        for (std::size_t s = 0; s < variant_.symbols.size(); ++s) {
          if ((variant_.exprs[guard.condition].symbols & symbol_bit(s)) != 0 && variant_.symbols[s].input == input) {
            names += concat(names.empty() ? "input '" : " and '", program_.input_names[input], "'");
            break;
          }
        }
      }
      mismatch_->reason = concat(names.empty() ? "inputs" : names, ": expected ", guard.text,
                                 guard.source.empty() ? "" : concat(", which ", guard.source, " assumes"),
                                 ", but it does not hold", print_symbols(variant_, values_, guard.condition));
    }
    return false;
  }

  bool check_strides(std::size_t exact) {
    const std::size_t i = program_.exact_inputs[exact];
    const ingot_tensor& tensor = inputs_[i].as.tensor;
    return has_strides(tensor, variant_.inputs[i], values_) || refuse(i, [&] {
             std::vector<std::int64_t> wanted;
             for (const ExprId stride : variant_.inputs[i].strides) {
               wanted.push_back(values_.integer(stride));
             }
             return concat("strides ", print_shape(wanted), ", got ", print_shape(view_of(tensor).strides),
                           ". What the model does depends on this input's layout, so a copy would give another result: "
                           "export with an example of that layout too");
           });
  }

  const Program& program_;
  const Variant& variant_;
  device::Id device_;
  std::span<const ingot_value> inputs_;
  Bindings& bindings_;
  Values& values_;
  Mismatch* mismatch_;
  const PhaseValues* phase_;
  std::uint64_t unknown_ = 0; ///< the bits of the counts, where there is no state
  std::size_t sections_ = 0;
};

} // namespace

bool match(const Program& program, device::Id device, std::span<const ingot_value> inputs, Bindings& bindings,
           Mismatch* mismatch, const PhaseValues* phase) {
  return Matcher(program, device, inputs, bindings, mismatch, phase).run();
}

PhaseValues phase_after(const StatePhase& phase, const Values& values) {
  PhaseValues next{phase.next};
  for (std::size_t i = 0; i < phase.counts.size(); ++i) {
    if (!values.valid(phase.counts[i])) {
      fail(Fault::input, "a count that the model keeps would not fit 64 bits");
    }
    next[1 + i] = values.integer(phase.counts[i]);
  }
  return next;
}

bool needs_copy(const Program& program, std::span<const ingot_value> inputs, const Values& values) {
  for (std::size_t i = 0; i < inputs.size(); ++i) {
    if (program.inputs[i].steps != 0 && !has_strides(inputs[i].as.tensor, program.variant.inputs[i], values)) {
      return true;
    }
  }
  return false;
}

bool in_range(const Symbol& symbol, std::int64_t bits) {
  if (symbol.is_float) {
    const auto value = std::bit_cast<double>(bits);
    return (!symbol.float_min || value >= *symbol.float_min) && (!symbol.float_max || value <= *symbol.float_max);
  }
  return bits >= symbol.min.value_or(bits) && bits <= symbol.max.value_or(bits);
}

std::string print_symbols(const Variant& variant, const Values& values, ExprId id) {
  std::string text;
  for (std::size_t i = 0; i < variant.symbols.size(); ++i) {
    if ((variant.exprs[id].symbols & symbol_bit(i)) != 0) {
      text += concat(text.empty() ? " (with " : ", ", variant.symbols[i].name, " = ",
                     print_symbol(variant.symbols[i], values.symbol(i)));
    }
  }
  return text.empty() ? text : text + ")";
}

} // namespace ingot::run
