#include <unordered_set>

#include "plan/fields.hpp"

namespace ingot {
namespace {

constexpr auto kCollectiveNames = std::to_array<std::string_view>(
    {"all_reduce", "reduce", "all_gather", "reduce_scatter", "all_to_all", "broadcast"});
constexpr auto kReductionNames = std::to_array<std::string_view>({"sum", "avg", "product", "min", "max"});

constexpr bool is_real(DType dtype) { return dtype >= DType::float16 && dtype <= DType::float64; }

/// What every supported NCCL can reduce. Truth values have only `min` and `max`.
constexpr bool can_reduce(DType dtype, Reduction reduction) {
  if (dtype == DType::boolean) {
    return reduction == Reduction::min || reduction == Reduction::max;
  }
  return is_real(dtype) || (is_integral(dtype) && size_of(dtype) != 2);
}

World::Communicator read_communicator(const Json& json, std::uint32_t world_size) {
  World::Communicator communicator{.name = read_name(json.at("name"))};
  const std::vector<Json> groups = json.at("groups").items(1);
  communicator.size = static_cast<std::uint32_t>(groups[0].items(1, world_size).size());
  std::unordered_set<std::uint32_t> seen;
  for (const Json& group : groups) {
    for (const Json& item : group.items(communicator.size, communicator.size)) {
      if (!seen.insert(communicator.ranks.emplace_back(read_index(item, world_size, "rank"))).second) {
        item.reject("rank ", communicator.ranks.back(), " is listed twice");
      }
    }
  }
  return communicator;
}

void read_factor(const Json& json, std::span<const Operand> operands, const Exprs& exprs, CollectiveStep& step) {
  const DType dtype = step.transfers[0].dtype;
  if (!reduces(step.kind) || step.reduction != Reduction::sum || !is_real(dtype) ||
      std::ranges::count(step.transfers, dtype, &Transfer::dtype) != std::ssize(step.transfers)) {
    json.reject("a factor needs a sum whose transfers share one of float16, bfloat16, float32 and float64");
  }
  if (const auto operand = json.find("operand")) {
    step.factor_operand = read_operand_index(*operand, operands, Access::read);
  } else {
    step.factor = read_number_expr(json.at("value"), exprs);
  }
}

} // namespace

std::string_view name_of(CollectiveKind kind) { return kCollectiveNames[static_cast<std::size_t>(kind)]; }

std::string_view name_of(Reduction reduction) { return kReductionNames[static_cast<std::size_t>(reduction)]; }

World read_world(const Json& json) {
  World world{.size = static_cast<std::uint32_t>(json.at("size").integer(1, kMaxRanks))};
  if (const auto rank = json.find("rank")) {
    world.rank = read_index(*rank, world.size, "rank");
  }
  std::unordered_set<std::string> names;
  for (const Json& item : json.at("communicators").items()) {
    if (!names.insert(world.communicators.emplace_back(read_communicator(item, world.size)).name).second) {
      item.reject("there are two communicators named '", world.communicators.back().name, "'");
    }
  }
  return world;
}

CollectiveStep read_collective(const Json& json, std::span<const Operand> operands, const Exprs& exprs,
                               const World& world) {
  CollectiveStep step{.communicator = read_index(json.at("communicator"), world.communicators.size(), "communicator"),
                      .kind = read_choice<CollectiveKind>(json.at("kind"), kCollectiveNames, "collective")};
  const std::uint32_t size = world.communicators[step.communicator].size;
  const bool split = step.kind == CollectiveKind::all_to_all;
  if (reduces(step.kind)) {
    step.reduction = read_choice<Reduction>(json.at("reduction"), kReductionNames, "reduction");
  }
  if (has_root(step.kind)) {
    step.root = read_index(json.at("root"), size, "rank");
  }
  if (split) {
    step.send_counts = read_integer_exprs(json.at("send_counts"), exprs, size, size);
    step.receive_counts = read_integer_exprs(json.at("receive_counts"), exprs, size, size);
  }
  const auto transfer = [&](const Json& item) {
    const DType dtype = read_dtype(item.at("dtype"));
    if (reduces(step.kind) && !can_reduce(dtype, step.reduction)) {
      item.reject("there is no ", name_of(step.reduction), " of ", dtype, " across ranks");
    }
    return Transfer{dtype, read_operand_index(item.at("send"), operands, Access::read),
                    read_operand_index(item.at("receive"), operands, Access::write),
                    split ? ExprId{} : read_integer_expr(item.at("count"), exprs)};
  };
  step.transfers = json.at("transfers").map(transfer, 1, split ? 1 : kMaxParams);
  if (const auto factor = json.find("factor")) {
    read_factor(*factor, operands, exprs, step);
  }
  return step;
}

} // namespace ingot
