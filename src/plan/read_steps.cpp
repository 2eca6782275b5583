#include "plan/fields.hpp"

namespace ingot {
namespace {

enum class StepOp : std::uint8_t { launch, fill, copy, read, assertion, branch, loop, host, collective, turn };

using Operands = std::span<const Operand>;

void expect_operands(const Json& json, Operands operands, std::initializer_list<Access> needed) {
  const auto allows = [](const Operand& operand, Access access) {
    return operand.access == access || operand.access == Access::read_write;
  };
  if (!std::ranges::equal(operands, needed, allows)) {
    std::string list;
    for (const Access access : needed) {
      list += access == Access::read ? " r" : " w";
    }
    json.reject("a '", json.text("op"), "' step takes ", needed.size(), " operand(s) with the access:", list);
  }
}

class StepReader {
public:
  StepReader(const Variant& variant, const Plan& plan)
      : variant_(variant), kernels_(plan.kernels), world_(plan.world) {}

  std::vector<Step> steps(const Json& json, int depth) {
    if (depth > kMaxNesting) {
      json.reject("branches and loops are nested more than ", kMaxNesting, " deep");
    }
    return json.map([&](const Json& item) { return step(item, depth); }, 0, kMaxSteps);
  }

private:
  [[nodiscard]] ExprId integer(const Json& json) const { return read_integer_expr(json, variant_.exprs); }

  [[nodiscard]] std::array<ExprId, 3> triple(const Json& json) const {
    const std::vector<ExprId> ids = read_integer_exprs(json, variant_.exprs, 3, 3);
    return {ids[0], ids[1], ids[2]};
  }

  template <class View> void read_view(const Json& json, View& view, std::size_t min, std::size_t max) const {
    view.sizes = read_integer_exprs(json.at("sizes"), variant_.exprs, min, max);
    view.strides = read_integer_exprs(json.at("strides"), variant_.exprs, view.sizes.size(), view.sizes.size());
  }

  [[nodiscard]] Operand operand(const Json& json) const {
    const auto access = read_choice<int>(json.at("access"), {"r", "w", "rw"}, "access");
    Operand operand{.buffer = read_index(json.at("buffer"), variant_.buffers.size(), "buffer"),
                    .offset = integer(json.at("offset")),
                    .access = static_cast<Access>(access + 1)};
    if (const auto region = json.find("region")) {
      operand.region = Region{.item = region->at("item").integer(1, 256)};
      read_view(*region, *operand.region, 0, kMaxAxes);
    }
    return operand;
  }

  [[nodiscard]] TensorMap tensor_map(const Json& json, Operands operands) const {
    TensorMap map{.operand = read_operand_index(json.at("operand"), operands),
                  .item = json.at("item").integer(1, 8),
                  .type = json.at("type").index(),
                  .swizzle = json.at("swizzle").index(),
                  .nan_fill = json.flag("nan_fill")};
    read_view(json, map, 1, 5);
    const auto extent = [](const Json& item) { return static_cast<std::uint32_t>(item.integer(1, 256)); };
    map.box = json.at("box").map(extent, map.sizes.size(), map.sizes.size());
    return map;
  }

  [[nodiscard]] KernelLaunch kernel_launch(const Json& json, Operands operands) const {
    KernelLaunch launch{.kernel = read_index(json.at("kernel"), kernels_.size(), "kernel"),
                        .grid = triple(json.at("grid"))};
    const std::vector<ParamType>& params = kernels_[launch.kernel].params;
    const std::vector<Json> args = json.at("args").items(params.size(), params.size());
    launch.args.reserve(args.size());
    for (std::size_t i = 0; i < args.size(); ++i) {
      if (params[i] == ParamType::tensormap) {
        launch.args.push_back({KernelArg::Kind::tensor_map, static_cast<std::uint32_t>(launch.tensor_maps.size())});
        launch.tensor_maps.push_back(tensor_map(args[i], operands));
      } else if (params[i] == ParamType::ptr && args[i].is_null()) {
        launch.args.emplace_back();
      } else if (params[i] == ParamType::ptr) {
        launch.args.push_back({KernelArg::Kind::operand, read_operand_index(args[i].at("operand"), operands)});
      } else {
        const Json value = args[i].at("value");
        const ExprId id = is_floating(params[i]) ? read_number_expr(value, variant_.exprs) : integer(value);
        launch.args.push_back({KernelArg::Kind::value, id});
      }
    }
    return launch;
  }

  [[nodiscard]] MatmulCall matmul(const Json& json, Operands operands) const {
    const auto matrix = [&](const Json& item, Access access) {
      return Matrix{read_operand_index(item.at("operand"), operands, access), triple(item.at("strides"))};
    };
    MatmulCall call{.batch = integer(json.at("batch")),
                    .m = integer(json.at("m")),
                    .n = integer(json.at("n")),
                    .k = integer(json.at("k")),
                    .dtype = read_dtype(json.at("dtype")),
                    .tf32 = json.flag("tf32"),
                    .alpha = json.at("alpha").real(),
                    .beta = json.at("beta").real(),
                    .a = matrix(json.at("a"), Access::read),
                    .b = matrix(json.at("b"), Access::read),
                    .out = matrix(json.at("out"), Access::write)};
    if (const auto c = json.find("c")) {
      call.c = matrix(*c, Access::read);
    } else if (call.beta != 0) {
      json.reject("beta is ", call.beta, ", but there is no c");
    }
    if (const auto bias = json.find("bias")) {
      call.bias = read_operand_index(*bias, operands, Access::read);
    }
    if (const auto activation = json.find("activation")) {
      call.activation = read_choice<Activation>(*activation, {"none", "relu"}, "activation");
    }
    return call;
  }

  [[nodiscard]] CudnnCall cudnn(const Json& name, const Json& json, Operands operands) const {
    CudnnCall call{.kind = read_choice<CudnnCall::Kind>(name, {"attention", "convolution"}, "library call"),
                   .dtype = read_dtype(json.at("dtype"))};
    if (call.dtype != DType::float16 && call.dtype != DType::bfloat16 && call.dtype != DType::float32) {
      json.reject("cuDNN takes float16, bfloat16 or float32, not ", call.dtype);
    }
    const auto tensor = [&](const Json& item, Access access, std::size_t least, std::size_t most) {
      LibraryTensor found{read_operand_index(item.at("operand"), operands, access)};
      read_view(item, found, least, most);
      return found;
    };
    const bool attention = call.kind == CudnnCall::Kind::attention;
    call.tensors[3] = tensor(json.at("out"), Access::write, 4, attention ? 4 : 5);
    const std::size_t rank = call.tensors[3].sizes.size();
    call.tensors[0] = tensor(json.at(attention ? "q" : "x"), Access::read, rank, rank);
    call.tensors[1] = tensor(json.at(attention ? "k" : "w"), Access::read, rank, rank);
    if (const auto third = attention ? json.at("v") : json.find("bias")) {
      call.tensors[2] = tensor(*third, Access::read, rank, rank);
    }
    if (attention) {
      call.causal = json.flag("causal");
      call.scale = json.at("scale").real();
      return call;
    }
    for (const auto& [field, values] :
         {std::pair{"stride", &call.stride}, {"padding", &call.padding}, {"dilation", &call.dilation}}) {
      const auto number = [](const Json& item) { return item.integer(0, INT32_MAX); };
      std::ranges::copy(json.at(field).map(number, rank - 2, rank - 2), values->begin());
    }
    return call;
  }

  [[nodiscard]] Alternative alternative(const Json& json, Operands operands) const {
    Alternative alternative;
    if (const auto when = json.find("when")) {
      alternative.when = integer(*when);
    }
    const auto library = json.find("library");
    if (library && read_choice<int>(*library, {"cublaslt", "cudnn"}, "library") == 1) {
      alternative.call = cudnn(json.at("call"), json.at("params"), operands);
    } else if (library) {
      read_choice<int>(json.at("call"), {"matmul"}, "library call");
      alternative.call = matmul(json.at("params"), operands);
    } else {
      alternative.call = kernel_launch(json, operands);
    }
    return alternative;
  }

  [[nodiscard]] ReadStep read_step(const Json& json, DType dtype) const {
    ReadStep step{.dtype = dtype};
    if (step.dtype == DType::complex64) {
      json.reject("a complex number cannot be read into a symbol");
    }
    step.symbols = json.at("symbols").map([&](const Json& item) {
      const std::uint32_t index = read_index(item, variant_.symbols.size(), "symbol");
      const Symbol& symbol = variant_.symbols[index];
      if (symbol.source != Symbol::Source::read || symbol.is_float != is_floating(step.dtype)) {
        item.reject("the symbol '", symbol.name, "' cannot be read from ", step.dtype, " elements");
      }
      return index;
    });
    return step;
  }

  [[nodiscard]] HostArg host_arg(const Json& json, Operands operands, int depth) const {
    HostArg arg;
    if (json.is_null()) {
      return arg;
    }
    if (const auto operand = json.find("operand")) {
      arg = {HostArg::Kind::tensor, read_operand_index(*operand, operands), read_dtype(json.at("dtype"))};
      read_view(json, arg, 0, kMaxAxes);
    } else if (const auto value = json.find("int")) {
      arg = {.kind = HostArg::Kind::integer, .value = integer(*value)};
    } else if (const auto real = json.find("float")) {
      arg = {.kind = HostArg::Kind::real, .value = read_number_expr(*real, variant_.exprs)};
    } else if (const auto flag = json.find("bool")) {
      arg = {.kind = HostArg::Kind::boolean, .value = integer(*flag)};
    } else if (const auto text = json.find("string")) {
      arg = {.kind = HostArg::Kind::string, .text = text->string()};
    } else if (const auto list = json.find("list"); list && depth < kMaxNesting) {
      arg.kind = HostArg::Kind::list;
      arg.items = list->map([&](const Json& item) { return host_arg(item, operands, depth + 1); });
    } else {
      json.reject("unknown kind of argument, or lists nested more than ", kMaxNesting, " deep");
    }
    return arg;
  }

  [[nodiscard]] HostStep host_step(const Json& json, Operands operands) const {
    HostStep step{.function = read_name(json.at("function")), .schema = json.text("schema")};
    step.arguments = json.at("arguments").map([&](const Json& item) { return host_arg(item, operands, 0); });
    if (const auto results = json.find("results")) {
      step.results = static_cast<std::uint32_t>(results->integer(0, std::ssize(step.arguments)));
    }
    for (const HostArg& result : std::span(step.arguments).last(step.results)) {
      if (result.kind != HostArg::Kind::tensor || !writes(operands[result.operand].access)) {
        json.reject("each result must be a tensor whose operand is written");
      }
    }
    return step;
  }

  Step step(const Json& json, int depth) {
    if (++count_ > kMaxSteps) {
      json.reject("the variant has more than ", kMaxSteps, " steps");
    }
    Step step{.name = json.text("name"), .source = json.text("source")};
    if (const auto operands = json.find("operands")) {
      step.operands = operands->map([&](const Json& item) { return operand(item); });
    }
    switch (read_choice<StepOp>(
        json.at("op"), {"launch", "fill", "copy", "read", "assert", "branch", "loop", "host", "collective", "turn"},
        "step")) {
    case StepOp::launch:
      step.action = LaunchStep{
          json.at("alternatives").map([&](const Json& item) { return alternative(item, step.operands); }, 1)};
      if (const auto flops = json.find("flops")) {
        std::get<LaunchStep>(step.action).flops = read_number_expr(*flops, variant_.exprs);
      }
      break;
    case StepOp::fill:
      expect_operands(json, step.operands, {Access::write});
      step.action = FillStep{integer(json.at("bytes")), static_cast<std::uint8_t>(json.at("value").integer(0, 255))};
      break;
    case StepOp::copy:
      expect_operands(json, step.operands, {Access::read, Access::write});
      step.action = CopyStep{integer(json.at("bytes"))};
      break;
    case StepOp::read:
      expect_operands(json, step.operands, {Access::read});
      step.action = read_step(json, read_dtype(json.at("dtype")));
      break;
    case StepOp::turn: {
      expect_operands(json, step.operands, {});
      ReadStep& turn = step.action.emplace<ReadStep>(read_step(json, DType::int64));
      turn.turn = true;
      if (loops_ == 0 || turn.symbols.size() != 1) {
        json.reject("a 'turn' step sets one symbol, inside a loop");
      }
      break;
    }
    case StepOp::assertion:
      step.action = AssertStep{integer(json.at("condition")), json.text("text")};
      break;
    case StepOp::branch: {
      BranchStep& branch = step.action.emplace<BranchStep>();
      branch.condition = integer(json.at("condition"));
      branch.then_steps = steps(json.at("then"), depth + 1);
      branch.else_steps = steps(json.at("else"), depth + 1);
      break;
    }
    case StepOp::loop: {
      LoopStep& loop = step.action.emplace<LoopStep>();
      ++loops_;
      loop.test = steps(json.at("test"), depth + 1);
      loop.condition = integer(json.at("condition"));
      loop.body = steps(json.at("body"), depth + 1);
      --loops_;
      break;
    }
    case StepOp::host:
      step.action = host_step(json, step.operands);
      break;
    case StepOp::collective:
      step.action = read_collective(json, step.operands, variant_.exprs, world_);
      break;
    }
    return step;
  }

  const Variant& variant_;
  std::span<const Kernel> kernels_;
  const World& world_;
  std::size_t count_ = 0;
  int loops_ = 0; ///< that the current step is inside
};

} // namespace

std::uint32_t read_operand_index(const Json& json, Operands operands, std::optional<Access> needed) {
  const std::uint32_t index = read_index(json, operands.size(), "operand");
  if (needed && operands[index].access != *needed && operands[index].access != Access::read_write) {
    json.reject("operand ", index, " is ", *needed == Access::read ? "read" : "written",
                ", but its access denies that");
  }
  return index;
}

std::vector<Step> read_steps(const Json& json, const Variant& variant, const Plan& plan) {
  return StepReader(variant, plan).steps(json, 0);
}

} // namespace ingot
