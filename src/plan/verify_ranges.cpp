#include "plan/verify_ranges.hpp"

#include <algorithm>
#include <deque>
#include <functional>

#include "base/error.hpp"
#include "base/shape.hpp"

namespace ingot {
namespace {

/// Holds any product of two sizes, and sums of many.
__extension__ using Wide = __int128;

/// Bytes from `begin` up to `end`, counted from an operand's offset.
struct Reach {
  Wide begin = 0;
  Wide end = 0;
};

/// The values of a variant's expressions at some sizes. Those that follow from a read are unknown.
using Probes = std::vector<const Values*>;

/// Nothing when a probe says nothing; otherwise what is wrong, or an empty string.
using Verdict = std::optional<std::string>;

Wide saturated(Wide value) { return std::clamp<Wide>(value, -INT64_MAX, INT64_MAX); }

bool may_be(const Values& values, ExprId condition, bool truth) {
  return !values.valid(condition) || values.holds(condition) == truth;
}

bool all_positive(const Values& values, std::span<const ExprId> ids) {
  return std::ranges::all_of(ids, [&](ExprId id) { return values.valid(id) && values.integer(id) > 0; });
}

Probes where(Probes probes, const std::function<bool(const Values&)>& holds) {
  std::erase_if(probes, [&](const Values* values) { return !holds(*values); });
  return probes;
}

/// Nothing for a view that is empty or unknown.
std::optional<Reach> reach_of(const Values& values, std::int64_t item, std::span<const ExprId> sizes,
                              std::span<const ExprId> strides) {
  if (!all_positive(values, sizes) || !std::ranges::all_of(strides, [&](ExprId id) { return values.valid(id); })) {
    return std::nullopt;
  }
  Reach reach{0, item};
  for (std::size_t axis = 0; axis < sizes.size(); ++axis) {
    const Wide step = saturated(Wide{values.integer(sizes[axis]) - 1} * values.integer(strides[axis])) * item;
    (step < 0 ? reach.begin : reach.end) += step;
  }
  return reach;
}

class RangeChecker {
public:
  RangeChecker(const Variant& variant, const Plan& plan, const Manifest& manifest, std::string place)
      : variant_(variant), plan_(plan), manifest_(manifest), place_(std::move(place)) {}

  void check() {
    std::deque<Values> points;
    Probes probes;
    for (const std::int64_t wanted : std::array<std::int64_t, 5>{16, 1, 0, 1024, std::int64_t{1} << 20}) {
      Values& values = points.emplace_back(variant_.exprs, variant_.symbols.size());
      for (std::size_t i = 0; i < variant_.symbols.size(); ++i) {
        if (const Symbol& symbol = variant_.symbols[i]; !symbol.is_float && symbol.source != Symbol::Source::read) {
          const std::int64_t highest = symbol.max.value_or(INT64_MAX);
          const std::int64_t value = wanted > 1024 ? symbol.max.value_or(wanted) : std::min(wanted, highest);
          values.set_symbol(i, std::max(value, symbol.min.value_or(INT64_MIN)));
        }
      }
      values.update();
      if (std::ranges::all_of(variant_.guards, [&](const Guard& it) { return may_be(values, it.condition, true); })) {
        probes.push_back(&values);
      }
    }
    check(variant_.steps, probes);
  }

private:
  void judge(const Probes& probes, const std::function<Verdict(const Values&)>& verdict) const {
    Verdict first;
    for (const Values* values : probes) {
      Verdict found = verdict(*values);
      if (found && found->empty()) {
        return;
      }
      if (!first) {
        first = std::move(found);
      }
    }
    if (first) {
      fail(Fault::package, place_, ", step '", step_->name, "': ", *first);
    }
  }

  [[nodiscard]] std::optional<Wide> bytes_of(const Buffer& buffer, const Values& values) const {
    if (buffer.kind == Buffer::Kind::weight) {
      return manifest_.weights[buffer.index].bytes;
    }
    if (buffer.kind == Buffer::Kind::temp) {
      return values.valid(buffer.bytes) ? std::optional<Wide>(values.integer(buffer.bytes)) : std::nullopt;
    }
    if (buffer.kind == Buffer::Kind::input) {
      const Input& input = variant_.inputs[buffer.index];
      const std::optional<Reach> reach = reach_of(values, size_of(input.dtype), input.sizes, input.strides);
      return reach ? std::optional(saturated(reach->end)) : std::nullopt;
    }
    const Output& output = variant_.outputs[buffer.index];
    if (!all_positive(values, output.sizes)) {
      return std::nullopt;
    }
    Wide bytes = size_of(output.dtype);
    for (const ExprId size : output.sizes) {
      bytes = saturated(bytes * values.integer(size));
    }
    return bytes;
  }

  /// With no `reach` the operand is only a pointer. That of an empty view may lie past the end of its buffer, by as
  /// much as the buffer's length for each axis.
  void check_operand(std::size_t index, const Probes& probes,
                     const std::function<std::optional<Reach>(const Values&)>& reach = nullptr) const {
    const Operand& operand = step_->operands[index];
    judge(probes, [&](const Values& values) -> Verdict {
      const std::optional<Wide> bytes = bytes_of(variant_.buffers[operand.buffer], values);
      const std::optional<Reach> touched = reach ? reach(values) : Reach{};
      if (!bytes || !touched || !values.valid(operand.offset) || (!reach && *bytes <= 0)) {
        return std::nullopt;
      }
      const Wide begin = values.integer(operand.offset) + touched->begin;
      const Wide end = values.integer(operand.offset) + touched->end;
      if (begin >= 0 && begin <= end && end <= (reach ? *bytes : *bytes * Wide{kMaxAxes})) {
        return "";
      }
      return concat("expected ", static_cast<std::int64_t>(saturated(end - begin)), " bytes at offset ",
                    static_cast<std::int64_t>(saturated(begin)), " to lie inside buffer ", operand.buffer,
                    ", which has ", static_cast<std::int64_t>(*bytes));
    });
  }

  void check_bytes(std::size_t operand, const Probes& probes, ExprId count, std::int64_t item = 1) const {
    check_operand(operand, probes, [&](const Values& values) {
      return values.valid(count) && values.holds(count) ? std::optional(Reach{0, Wide{values.integer(count)} * item})
                                                        : std::nullopt;
    });
  }

  void check_view(std::size_t operand, const Probes& probes, std::int64_t item, std::span<const ExprId> sizes,
                  std::span<const ExprId> strides) const {
    check_operand(operand, probes, [&](const Values& values) { return reach_of(values, item, sizes, strides); });
  }

  void check(const KernelLaunch& launch, const Probes& all) const {
    const Probes probes = where(all, [&](const Values& values) { return all_positive(values, launch.grid); });
    const Kernel& kernel = plan_.kernels[launch.kernel];
    for (std::size_t i = 0; i < launch.args.size(); ++i) {
      const KernelArg& arg = launch.args[i];
      const std::string_view type = name_of(kernel.params[i]);
      if (arg.kind == KernelArg::Kind::operand) {
        check_operand(arg.index, probes);
      } else if (arg.kind == KernelArg::Kind::tensor_map) {
        check_operand(launch.tensor_maps[arg.index].operand, probes);
      } else if (arg.kind == KernelArg::Kind::value && !is_floating(kernel.params[i]) && !type.ends_with("64")) {
        const std::int64_t count = std::int64_t{1} << (type.ends_with("32") ? 32 : type.ends_with("16") ? 16 : 8);
        const std::int64_t least = type.starts_with('u') ? 0 : -count / 2;
        judge(probes, [&](const Values& values) -> Verdict {
          if (!values.valid(arg.index)) {
            return std::nullopt;
          }
          const std::int64_t value = values.integer(arg.index);
          return value >= least && value < least + count
                     ? ""
                     : concat("kernel '", kernel.name, "': expected argument ", i, " to fit ", type, ", got ", value);
        });
      }
    }
  }

  void check(const MatmulCall& call, const Probes& all) const {
    const Probes probes =
        where(all, [&](const Values& at) { return all_positive(at, std::array{call.batch, call.m, call.n, call.k}); });
    const auto matrix = [&](const Matrix& which, ExprId rows, ExprId columns) {
      check_view(which.operand, probes, size_of(call.dtype), std::array{call.batch, rows, columns}, which.strides);
    };
    matrix(call.a, call.m, call.k);
    matrix(call.b, call.k, call.n);
    matrix(call.out, call.m, call.n);
    matrix(call.c.value_or(call.out), call.m, call.n);
    if (call.bias) {
      check_operand(*call.bias, probes,
                    [&](const Values& values) { return Reach{0, Wide{values.integer(call.n)} * size_of(call.dtype)}; });
    }
  }

  void check(const LaunchStep& launch, Probes probes) const {
    for (const Alternative& alternative : launch.alternatives) {
      const std::optional<ExprId> when = alternative.when;
      const Probes taking = where(probes, [&](const Values& values) { return !when || may_be(values, *when, true); });
      if (const auto* kernel = std::get_if<KernelLaunch>(&alternative.call)) {
        check(*kernel, taking);
        probes = where(probes, [&](const Values& values) { return when && may_be(values, *when, false); });
      } else if (const auto* product = std::get_if<MatmulCall>(&alternative.call)) {
        check(*product, taking);
      } else if (const auto* call = std::get_if<CudnnCall>(&alternative.call)) {
        for (const LibraryTensor& tensor : call->tensors) {
          if (!tensor.sizes.empty()) {
            check_view(tensor.operand, taking, size_of(call->dtype), tensor.sizes, tensor.strides);
          }
        }
      }
    }
  }

  /// How much more than `count` a side holds depends on the group, and is left to the call.
  void check(const CollectiveStep& collective, const Probes& probes) const {
    for (const Transfer& transfer : collective.transfers) {
      if (collective.kind != CollectiveKind::all_to_all) {
        check_bytes(transfer.send, probes, transfer.count, size_of(transfer.dtype));
        check_bytes(transfer.receive, probes, transfer.count, size_of(transfer.dtype));
      }
    }
  }

  void check(const std::vector<HostArg>& arguments, const Probes& probes) const {
    for (const HostArg& argument : arguments) {
      if (argument.kind == HostArg::Kind::tensor) {
        check_view(argument.operand, probes, size_of(argument.dtype), argument.sizes, argument.strides);
      }
      check(argument.items, probes);
    }
  }

  void check(const std::vector<Step>& steps, Probes probes) {
    for (const Step& step : steps) {
      if (const auto* assertion = std::get_if<AssertStep>(&step.action)) {
        probes = where(probes, [&](const Values& values) { return may_be(values, assertion->condition, true); });
      }
    }
    const auto when = [&](ExprId condition, bool truth) {
      return where(probes, [&](const Values& values) { return may_be(values, condition, truth); });
    };
    for (const Step& step : steps) {
      step_ = &step;
      for (std::size_t i = 0; i < step.operands.size(); ++i) {
        if (const std::optional<Region>& region = step.operands[i].region) {
          check_view(i, probes, region->item, region->sizes, region->strides);
        }
      }
      if (const auto* launch = std::get_if<LaunchStep>(&step.action)) {
        check(*launch, probes);
      } else if (const auto* fill = std::get_if<FillStep>(&step.action)) {
        check_bytes(0, probes, fill->bytes);
      } else if (const auto* copy = std::get_if<CopyStep>(&step.action)) {
        check_bytes(0, probes, copy->bytes);
        check_bytes(1, probes, copy->bytes);
      } else if (const auto* read = std::get_if<ReadStep>(&step.action);
                 read != nullptr && !read->turn && !read->symbols.empty()) {
        const Reach reach{0, Wide{size_of(read->dtype)} * std::ssize(read->symbols)};
        check_operand(0, probes, [&](const Values& /*values*/) { return reach; });
      } else if (const auto* host = std::get_if<HostStep>(&step.action)) {
        check(host->arguments, probes);
      } else if (const auto* collective = std::get_if<CollectiveStep>(&step.action)) {
        check(*collective, probes);
      } else if (const auto* branch = std::get_if<BranchStep>(&step.action)) {
        check(branch->then_steps, when(branch->condition, true));
        check(branch->else_steps, when(branch->condition, false));
      } else if (const auto* loop = std::get_if<LoopStep>(&step.action)) {
        check(loop->test, probes);
        check(loop->body, when(loop->condition, true));
      }
    }
  }

  const Variant& variant_;
  const Plan& plan_;
  const Manifest& manifest_;
  std::string place_;
  const Step* step_ = nullptr;
};

} // namespace

void verify_ranges(const Plan& plan, const Manifest& manifest) {
  for (const Entry& entry : plan.entries) {
    for (std::size_t i = 0; i < entry.variants.size(); ++i) {
      RangeChecker(entry.variants[i], plan, manifest, concat("entry '", entry.name, "', variant ", i)).check();
    }
  }
  if (plan.prepare) {
    RangeChecker(*plan.prepare, plan, manifest, "prepare").check();
  }
}

} // namespace ingot
