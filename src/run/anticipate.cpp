#include "run/anticipate.hpp"

#include <algorithm>
#include <cmath>

#include "base/error.hpp"
#include "run/match.hpp"

namespace ingot::run {
namespace {

constexpr int kSamples = 4096;
// A sample scales all sizes by one power of two, and each by another of its own.
constexpr double kLeastPower = -3;
constexpr double kMostPower = 5;
constexpr double kOwnPower = 1.5;
// Half of the samples let the sizes stray further from one another.
constexpr double kWidePower = 5;
// A variant that fixes a size gets one sample for so many of a general one.
constexpr int kGeneralTurns = 7;
// The driver takes about 20 µs for each.
constexpr std::size_t kMostNodes = 6144;
// A graph is worth half as much to kernels that write the first, and those that write the second outlast their
// launches.
constexpr double kShortBytes = 256 << 10;
constexpr double kLongBytes = 8 << 20;
constexpr std::int64_t kAnyBytes = std::int64_t{1} << 46;

/// Inputs like a call's, at other sizes. Their data is never read.
class Sampler {
public:
  Sampler(const Variant& variant, std::span<const ingot_value> inputs)
      : variant_(variant), called_(inputs), values_(variant.exprs, variant.symbols.size()),
        inputs_(inputs.begin(), inputs.end()), numbers_(inputs.size()) {}

  /// Whether the variant has tensors like the call's, and a size that is not fixed.
  static bool suits(const Variant& variant, std::span<const ingot_value> inputs) {
    const auto is_like = [](const Input& input, const ingot_value& given) {
      return given.kind == INGOT_TENSOR
                 ? input.kind == ValueKind::tensor && std::cmp_equal(input.sizes.size(), given.as.tensor.ndim)
                 : input.kind != ValueKind::tensor;
    };
    const auto varies = [&](const Input& input) {
      return std::ranges::any_of(input.sizes, [&](ExprId id) { return !variant.exprs.literal(id); });
    };
    return std::ranges::equal(variant.inputs, inputs, is_like) && std::ranges::any_of(variant.inputs, varies);
  }

  static std::size_t fixed_sizes(const Variant& variant) {
    const auto is_fixed = [&](ExprId id) { return variant.exprs.literal(id).has_value(); };
    std::size_t count =
        std::ranges::count_if(variant.symbols, [](const Symbol& each) { return each.min && each.min == each.max; });
    for (const Input& input : variant.inputs) {
      count += std::ranges::count_if(input.sizes, is_fixed);
    }
    return count;
  }

  /// The same for the same number. Empty if the sizes make no sense.
  std::span<const ingot_value> sample(int number) {
    std::uint64_t state = number;
    const auto draw = [&](double low, double high) {
      state = extend_hash(extend_hash(state, ~std::uint64_t{0}), 1);
      return low + ((high - low) * std::ldexp(static_cast<double>(state >> 32U), -32));
    };
    const double power = kLeastPower + ((kMostPower - kLeastPower) * number / kSamples);
    const double own = draw(0, 2) < 1 ? kWidePower : kOwnPower;
    for (std::size_t index = 0; index < variant_.symbols.size(); ++index) {
      if (const Symbol& symbol = variant_.symbols[index]; symbol.source == Symbol::Source::size) {
        const auto given = static_cast<double>(called_[symbol.input].as.tensor.shape[symbol.axis]);
        const double seen = std::clamp<double>(
            (given - static_cast<double>(symbol.offset)) / static_cast<double>(symbol.scale), 1, kAnyBytes);
        std::int64_t size = std::llround(seen * std::exp2(power + draw(-own, own)));
        // Multiples of 16 often have kernels of their own.
        size = size >= 16 && draw(0, 4) < 1 ? size / 16 * 16 : size;
        values_.set_symbol(index, std::min(std::max(size, symbol.min.value_or(1)), symbol.max.value_or(size)));
      } else if (symbol.source == Symbol::Source::scalar && !symbol.is_float) {
        values_.set_symbol(index, called_[symbol.input].as.integer);
      }
    }
    values_.update();
    for (std::size_t index = 0; index < inputs_.size(); ++index) {
      if (inputs_[index].kind == INGOT_TENSOR && !resize(variant_.inputs[index], index)) {
        return {};
      }
    }
    return inputs_;
  }

private:
  bool resize(const Input& input, std::size_t index) {
    std::vector<std::int64_t>& numbers = numbers_[index];
    numbers.clear();
    for (const auto* ids : {&input.sizes, &input.strides}) {
      for (const ExprId id : *ids) {
        if (!values_.valid(id)) {
          return false;
        }
        numbers.push_back(values_.integer(id));
      }
    }
    inputs_[index].as.tensor.shape = numbers.data();
    inputs_[index].as.tensor.strides = numbers.data() + input.sizes.size();
    return true;
  }

  const Variant& variant_;
  std::span<const ingot_value> called_;
  Values values_;
  std::vector<ingot_value> inputs_;
  std::vector<std::vector<std::int64_t>> numbers_;
};

/// They take turns. The call's own variant may be for a single size, as that of a batch of one often is.
std::vector<Sampler> samplers_of(std::span<const Program> variants, std::span<const ingot_value> inputs) {
  std::vector<Sampler> found;
  std::size_t fewest = SIZE_MAX;
  for (const Program& each : variants) {
    fewest = Sampler::suits(each.variant, inputs) ? std::min(fewest, Sampler::fixed_sizes(each.variant)) : fewest;
  }
  for (const Program& each : variants) {
    const int turns = Sampler::fixed_sizes(each.variant) == fewest ? kGeneralTurns : 1;
    for (int turn = 0; turn < turns && Sampler::suits(each.variant, inputs); ++turn) {
      found.emplace_back(each.variant, inputs);
    }
  }
  return found;
}

/// Binds a variant to sizes that no call has brought.
struct Rehearsal {
  Rehearsal(const Program& of, device::Device& device, const WeightTable& weights) : program(of), bindings(of, device) {
    for (std::size_t slot = 0; slot < program.schedule.slots.size(); ++slot) {
      bindings.set_slot(slot, {device::to_address(schedule::kSlotAlignment), kAnyBytes});
    }
    for (const std::uint32_t buffer : program.weight_buffers) {
      bindings.set_slot(buffer, weights.extents[program.variant.buffers[buffer].index]);
    }
    for (const std::uint32_t symbol : program.seeds) {
      bindings.values().set_symbol(symbol, 0);
    }
    for (const schedule::Phase::Work& work : program.schedule.phases.front().work) {
      if (work.role == schedule::Phase::Work::Role::whole && work.host == nullptr) {
        segments.push_back(work.segment);
        steps += program.segments[work.segment].nodes.size();
      }
    }
  }

  /// What a graph is worth at these sizes, from 0 to 1.
  double worth() {
    const Values& values = bindings.values();
    double bytes = 0;
    for (const std::uint32_t buffer : program.sized[0].temps) {
      const ExprId id = program.variant.buffers[buffer].bytes;
      bytes += values.valid(id) ? static_cast<double>(std::max<std::int64_t>(values.integer(id), 0)) : 0;
    }
    const auto count = static_cast<double>(steps);
    return bytes < kLongBytes * count ? kShortBytes / (kShortBytes + (bytes / count)) : 0;
  }

  /// Equal for sizes of one class. There is none where a library would have to be asked. It also sets `shared`.
  std::optional<std::uint64_t> key() {
    shared.clear();
    const Values& values = bindings.values();
    std::uint64_t found = device::to_word(&program);
    for (const std::size_t segment : segments) {
      for (const Step* step : program.schedule.segments[segment].steps) {
        const auto* launch = std::get_if<LaunchStep>(&step->action);
        shared.push_back(0);
        if (launch == nullptr) {
          continue;
        }
        const auto chosen = std::ranges::find_if(
            launch->alternatives, [&](const Alternative& each) { return !each.when || values.holds(*each.when); });
        const auto* call = chosen != launch->alternatives.end() ? std::get_if<KernelLaunch>(&chosen->call) : nullptr;
        if (call == nullptr) {
          return std::nullopt;
        }
        std::uint64_t blocks = 1;
        for (const ExprId id : call->grid) {
          blocks *= static_cast<std::uint64_t>(values.integer(id));
        }
        shared.back() = program.functions[call->kernel]->shared_for(static_cast<std::int64_t>(blocks));
        found = extend_hash(found, blocks == 0 ? 0 : call->kernel + 1);
      }
    }
    return found;
  }

  const Program& program;
  Bindings bindings;
  std::vector<std::size_t> segments;
  std::size_t steps = 0;
  std::vector<std::uint32_t> shared; ///< the memory that each step asks for
};

struct SizeClass {
  std::uint64_t key;
  int sample;
  std::vector<std::uint32_t> shared; ///< the least that any sample asks for, so that its graph takes them all
  double worth = 0;
};

} // namespace

void anticipate(Environment& environment, const ContextPool::Lease& context, std::span<const Program> variants,
                std::span<const ingot_value> inputs, const Call& call) {
  const Program& called = variants[call.variant];
  std::vector<Sampler> samplers = samplers_of(variants, inputs);
  if (samplers.empty()) {
    return;
  }
  std::vector<std::unique_ptr<Rehearsal>> rehearsals(variants.size());
  const auto rehearsed = [&](int number) -> Rehearsal* {
    const std::span<const ingot_value> sample = samplers[number % samplers.size()].sample(number);
    for (std::size_t index = 0; index < variants.size() && !sample.empty(); ++index) {
      const Variant& variant = variants[index].variant;
      if (variant.phase && called.variant.phase && variant.phase->value != called.variant.phase->next) {
        continue;
      }
      if (!rehearsals[index]) {
        rehearsals[index] = std::make_unique<Rehearsal>(variants[index], environment.device, call.weights);
      }
      if (match(variants[index], environment.device.info().id, sample, rehearsals[index]->bindings, nullptr)) {
        return rehearsals[index].get();
      }
    }
    return nullptr;
  };
  // The call itself has succeeded. Sizes that fail here fail again, and say why, if a call brings them.
  const auto attempt = [](const auto& body) {
    try {
      body();
    } catch (const Error&) { // NOLINT(bugprone-empty-catch)
    }
  };
  std::vector<SizeClass> classes;
  for (int number = 0; number < kSamples; ++number) {
    attempt([&] {
      Rehearsal* rehearsal = rehearsed(number);
      const double worth = rehearsal != nullptr ? rehearsal->worth() : 0;
      if (const std::optional<std::uint64_t> key = worth > 0 ? rehearsal->key() : std::nullopt) {
        const auto known = std::ranges::find(classes, *key, &SizeClass::key);
        SizeClass& own =
            known != classes.end() ? *known : classes.emplace_back(SizeClass{*key, number, rehearsal->shared});
        own.worth += worth;
        std::ranges::transform(own.shared, rehearsal->shared, own.shared.begin(), std::ranges::min);
      }
    });
  }
  for (std::size_t nodes = 0; nodes < kMostNodes && !classes.empty();) {
    const auto likeliest = std::ranges::max_element(classes, {}, &SizeClass::worth);
    Rehearsal& rehearsal = *rehearsed(likeliest->sample);
    std::span<const std::uint32_t> shared = likeliest->shared;
    for (const std::size_t segment : rehearsal.segments) {
      attempt([&] {
        rehearsal.bindings.bind(segment);
        BoundSegment bound = rehearsal.bindings.segment(segment);
        for (std::size_t step = 0; step < bound.launches.size(); ++step) {
          bound.launches[step].shared = shared[step];
        }
        nodes += context->frame(rehearsal.program).anticipate(segment, bound, call.queue.stream);
      });
      shared = shared.subspan(rehearsal.program.schedule.segments[segment].steps.size());
    }
    classes.erase(likeliest);
  }
}

} // namespace ingot::run
