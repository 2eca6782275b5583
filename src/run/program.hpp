#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "device/launch.hpp"
#include "run/flow.hpp"
#include "schedule/schedule.hpp"

namespace ingot::run {

using Functions = std::vector<std::unique_ptr<device::Function>>;

/// What a launch record is made from, as masks. Several symbols or buffers may share a bit.
struct Sources {
  std::uint64_t symbols = 0;
  std::uint64_t buffers = 0;

  [[nodiscard]] bool meets(const Sources& other) const {
    return ((symbols & other.symbols) | (buffers & other.buffers)) != 0;
  }
  Sources& operator|=(const Sources& other) {
    symbols |= other.symbols;
    buffers |= other.buffers;
    return *this;
  }
};

/// A variant with all that its calls look up. It is immutable, and points into the model's plan.
struct Program {
  static constexpr std::uint32_t kNoBuffer = UINT32_MAX;

  struct InputUse {
    std::uint32_t buffer = kNoBuffer; ///< none when no step touches the input
    std::uint32_t steps = 0;          ///< that need it on the device, so all but reads
  };
  /// What can be given memory once a stage is over.
  struct Sized {
    std::vector<std::uint32_t> temps;   ///< buffers
    std::vector<std::uint32_t> outputs; ///< tensor outputs
  };
  struct SegmentSources {
    std::vector<Sources> nodes;
    std::vector<std::uint32_t> symbols; ///< that any node uses, but for seeds and `crowded_symbols`
    bool crowded = false;               ///< some node may use one of `crowded_symbols`
  };

  Program(std::string name, std::span<const std::string> input_names, const Variant& variant, const Manifest& manifest,
          const Functions& functions, bool gpu);

  std::string name; ///< the entry's
  std::span<const std::string> input_names;
  const Variant& variant;
  const Functions& functions;
  schedule::Schedule schedule;
  Flows flows = find_flows(variant, schedule);

  std::vector<SegmentSources> segments;
  std::vector<std::uint64_t> slot_bits; ///< each slot's bit in Sources::buffers
  std::vector<InputUse> inputs;
  std::vector<std::uint32_t> exact_inputs;
  std::vector<std::uint32_t> output_buffers;
  std::vector<std::uint32_t> weight_buffers; ///< those that are not state
  std::vector<std::uint32_t> state_buffers;
  std::vector<std::uint32_t> seeds;
  std::vector<std::uint32_t> crowded_symbols; ///< the others that share the last bit of a mask
  std::vector<Sized> sized;                   ///< by stage
  bool late_temps = false;                    ///< some temporary's size follows from a read
  bool writes_inputs = false;
};

/// Such as "step 'mm_3' (model.py:12)".
std::string describe(const Step& step);

} // namespace ingot::run
