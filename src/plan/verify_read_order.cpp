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
  explicit ReadOrder(const Variant& variant) : variant_(variant), symbols_(variant.symbols.size()) {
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

  void use(ExprId id) const {
    if (now_ < exprs_[id].begin || now_ > exprs_[id].end) {
      fail(Fault::package, "'", print_expr(variant_, id), "' is used by ", user_,
           " before its symbols are read, or outside the steps that read them");
    }
  }
  void use(std::span<const ExprId> ids) const {
    for (const ExprId id : ids) {
      use(id);
    }
  }
  template <class View> void use_view(const View& view) const {
    use(view.sizes);
    use(view.strides);
  }
  void use(const Operand& operand) const {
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
  void use(const KernelLaunch& launch) const {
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
  void use(const MatmulCall& call) const {
    use(std::array{call.batch, call.m, call.n, call.k});
    for (const Matrix& matrix : {call.a, call.b, call.out, call.c.value_or(call.out)}) {
      use(matrix.strides);
    }
  }
  void use(const CudnnCall& call) const {
    for (const LibraryTensor& tensor : call.tensors) {
      use_view(tensor);
    }
  }
  void use(const std::vector<HostArg>& args) const {
    for (const HostArg& arg : args) {
      if (arg.kind == HostArg::Kind::integer || arg.kind == HostArg::Kind::real || arg.kind == HostArg::Kind::boolean) {
        use(arg.value);
      }
      use_view(arg);
      use(arg.items);
    }
  }
  void use(const LaunchStep& step) const {
    for (const Alternative& alternative : step.alternatives) {
      if (alternative.when) {
        use(*alternative.when);
      }
      std::visit([&](const auto& call) { use(call); }, alternative.call);
    }
  }
  void use(const FillStep& step) const { use(step.bytes); }
  void use(const CopyStep& step) const { use(step.bytes); }
  void use(const ReadStep& /*step*/) const {}
  void use(const AssertStep& step) const { use(step.condition); }
  void use(const HostStep& step) const { use(step.arguments); }
  void use(const CollectiveStep& step) const {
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
  std::size_t now_ = 0;
  std::string_view user_;
};

} // namespace

void verify_read_order(const Variant& variant) { ReadOrder(variant).verify(); }

} // namespace ingot
