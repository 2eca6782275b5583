#include <algorithm>
#include <limits>

#include "base/error.hpp"
#include "plan/print.hpp"
#include "plan/verify.hpp"

namespace ingot {
namespace {

/// Numbers the steps in listed order, so that a symbol has a value over one interval of them, and an expression over
/// the intersection of its operands' intervals.
class ReadOrder {
public:
  explicit ReadOrder(const Variant& variant)
      : variant_(variant), symbols_(variant.symbols.size()), uses_(variant.exprs.size()) {
    for (std::size_t i = 0; i < symbols_.size(); ++i) {
      if (variant.symbols[i].source == Symbol::Source::read) {
        symbols_[i].begin = kNever;
      }
    }
    std::vector<std::uint32_t> outermost;
    place_reads(variant.steps, outermost);
    for (const Expr& node : variant.exprs.nodes()) {
      Interval live = node.op == ExprOp::symbol ? symbols_[static_cast<std::size_t>(node.literal)] : Interval{};
      for (const ExprId operand : std::span(node.operands).first(static_cast<std::size_t>(arity_of(node.op)))) {
        live = {std::max(live.begin, exprs_[operand].begin), std::min(live.end, exprs_[operand].end)};
      }
      exprs_.push_back(live);
    }
  }

  void verify() {
    now_ = 0;
    user_ = "an input or a guard";
    for (const Guard& guard : variant_.guards) {
      use(guard.condition);
    }
    for (const Input& input : variant_.inputs) {
      use_view(input);
    }
    visit(variant_.steps);
    ++now_;
    user_ = "an output";
    for (const Output& output : variant_.outputs) {
      use(output.kind == ValueKind::tensor ? std::span<const ExprId>(output.sizes) : std::span(&output.value, 1));
    }
  }

  /// After verify().
  std::vector<bool> shared_symbols() && {
    std::vector<std::size_t> counts(symbols_.size());
    for (auto id = static_cast<ExprId>(uses_.size()); id-- > 0;) {
      const Expr& node = variant_.exprs[id];
      const std::size_t count = std::min<std::size_t>(uses_[id], 2);
      for (const ExprId operand : std::span(node.operands).first(static_cast<std::size_t>(arity_of(node.op)))) {
        uses_[operand] += count;
      }
      if (node.op == ExprOp::symbol) {
        counts[static_cast<std::size_t>(node.literal)] += count;
      }
    }
    std::vector<bool> shared(counts.size());
    std::transform(counts.begin(), counts.end(), shared.begin(), [](std::size_t count) { return count > 1; });
    return shared;
  }

private:
  static constexpr std::size_t kNever = std::numeric_limits<std::size_t>::max();

  /// Both ends included.
  struct Interval {
    std::size_t begin = 0;
    std::size_t end = kNever;
  };

  /// Adds to `scope` the symbols that these steps leave set.
  void place_reads(const std::vector<Step>& steps, std::vector<std::uint32_t>& scope) {
    std::vector<std::uint32_t> inner;
    const auto close = [&] {
      for (const std::uint32_t symbol : inner) {
        symbols_[symbol].end = now_;
      }
      inner.clear();
    };
    for (const Step& step : steps) {
      ++now_;
      if (const auto* read = std::get_if<ReadStep>(&step.action)) {
        for (const std::uint32_t symbol : read->symbols) {
          if (symbols_[symbol].begin != kNever) {
            fail(Fault::package, "the symbol '", variant_.symbols[symbol].name, "' is read twice");
          }
          symbols_[symbol].begin = now_ + 1;
          scope.push_back(symbol);
        }
      } else if (const auto* branch = std::get_if<BranchStep>(&step.action)) {
        place_reads(branch->then_steps, inner);
        close();
        place_reads(branch->else_steps, inner);
        close();
      } else if (const auto* loop = std::get_if<LoopStep>(&step.action)) {
        place_reads(loop->test, inner);
        ++now_;
        place_reads(loop->body, inner);
        close();
      }
    }
  }

  void visit(const std::vector<Step>& steps) {
    for (const Step& step : steps) {
      ++now_;
      user_ = step.name;
      for (const Operand& operand : step.operands) {
        use(operand);
      }
      std::visit([&](const auto& action) { use(action); }, step.action);
    }
  }

  void use(ExprId id) {
    ++uses_[id];
    if (now_ < exprs_[id].begin || now_ > exprs_[id].end) {
      fail(Fault::package, "'", print_expr(variant_, id), "' is used by ", user_,
           " before its symbols are read, or outside the steps that read them");
    }
  }
  void use(std::span<const ExprId> ids) {
    for (const ExprId id : ids) {
      use(id);
    }
  }
  template <class View> void use_view(const View& view) {
    use(view.sizes);
    use(view.strides);
  }
  void use(const Operand& operand) {
    use(operand.offset);
    if (operand.region) {
      use_view(*operand.region);
    }
    if (const Buffer& buffer = variant_.buffers[operand.buffer]; buffer.kind == Buffer::Kind::temp) {
      use(buffer.bytes);
    } else if (buffer.kind == Buffer::Kind::output) {
      use(variant_.outputs[buffer.index].sizes);
    }
  }
  void use(const KernelLaunch& launch) {
    use(launch.grid);
    for (const KernelArg& arg : launch.args) {
      if (arg.kind == KernelArg::Kind::value) {
        use(arg.index);
      }
    }
    for (const TensorMap& map : launch.tensor_maps) {
      use_view(map);
    }
  }
  void use(const MatmulCall& call) {
    use(std::array{call.batch, call.m, call.n, call.k});
    for (const Matrix& matrix : {call.a, call.b, call.out, call.c.value_or(call.out)}) {
      use(matrix.strides);
    }
  }
  void use(const CudnnCall& call) {
    for (const LibraryTensor& tensor : call.tensors) {
      use_view(tensor);
    }
  }
  void use(const std::vector<HostArg>& args) {
    for (const HostArg& arg : args) {
      if (arg.kind == HostArg::Kind::integer || arg.kind == HostArg::Kind::real || arg.kind == HostArg::Kind::boolean) {
        use(arg.value);
      }
      use_view(arg);
      use(arg.items);
    }
  }
  void use(const LaunchStep& step) {
    for (const Alternative& alternative : step.alternatives) {
      if (alternative.when) {
        use(*alternative.when);
      }
      std::visit([&](const auto& call) { use(call); }, alternative.call);
    }
  }
  void use(const FillStep& step) { use(step.bytes); }
  void use(const CopyStep& step) { use(step.bytes); }
  static void use(const ReadStep& /*step*/) {}
  void use(const AssertStep& step) { use(step.condition); }
  void use(const HostStep& step) { use(step.arguments); }
  void use(const CollectiveStep& step) {
    if (step.kind != CollectiveKind::all_to_all) {
      for (const Transfer& transfer : step.transfers) {
        use(transfer.count);
      }
    }
    use(step.send_counts);
    use(step.receive_counts);
    if (step.factor) {
      use(*step.factor);
    }
  }
  void use(const BranchStep& step) {
    use(step.condition);
    visit(step.then_steps);
    visit(step.else_steps);
  }
  void use(const LoopStep& step) {
    visit(step.test);
    ++now_;
    user_ = "a loop's condition";
    use(step.condition);
    visit(step.body);
  }

  const Variant& variant_;
  std::vector<Interval> symbols_;
  std::vector<Interval> exprs_;
  std::vector<std::size_t> uses_; ///< of each expression
  std::size_t now_ = 0;
  std::string_view user_;
};

} // namespace

void verify_read_order(const Variant& variant) { ReadOrder(variant).verify(); }

std::vector<bool> shared_symbols(const Variant& variant) {
  ReadOrder order(variant);
  order.verify();
  return std::move(order).shared_symbols();
}

} // namespace ingot
