// The routines that make or move elements without computing on them.
#include <bit>
#include <cstring>

#include "device/cpu/tile/routines/routines.hpp"
#include "device/cpu/tile/routines/vector.hpp"

namespace ingot::tile {
namespace {

template <class T> void set(const Step& step, const Frame& frame, T value) {
  std::fill_n(step.output<T>(frame), lanes, value);
}

template <class T> void constant(const Step& step, Frame& frame) {
  set(step, frame, static_cast<T>(step.get<uint64_t>()));
}

template <class T> void argument(const Step& step, Frame& frame) {
  set(step, frame, static_cast<T>(frame.arguments[step.get<uint64_t>()].bits));
}

// Vectorised because a wide load that follows several narrow stores has to wait for them.
struct ProgramId {
  template <int> static void run(const Step& step, Frame& frame) { set(step, frame, frame.id[step.get<uint64_t>()]); }
};

struct Iota {
  template <int> static void run(const Step& step, Frame& frame) {
    auto* out = step.output<uint32_t>(frame);
    const uint32_t last = step.count - 1;
    for (uint32_t at = 0; at <= (last | (lanes - 1)); ++at) {
      out[at] = at & last;
    }
  }
};

template <class T> struct Copy {
  template <int> static void run(const Step& step, Frame& frame) {
    const auto* in = step.input<T>(frame, 0);
    auto* out = step.output<T>(frame);
    for (size_t at = 0, count = step.count; at < count; at += lanes) {
#pragma omp simd
      for (size_t lane = at; lane < at + lanes; ++lane) {
        out[lane] = in[lane];
      }
    }
  }
};

/// Costs nothing for a run that is in its place already, as most are under a mask of rows.
struct SelectRuns {
  template <int> static void run(const Step& step, Frame& frame) {
    const auto* condition = step.input<uint32_t>(frame, 0);
    const size_t length = step.get<uint64_t>();
    auto* out = step.output<uint32_t>(frame);
    for (size_t start = 0, count = step.count; start < count; start += length) {
      const size_t side = *condition++ != 0 ? 1 : 2;
      const auto* in = step.input<uint32_t>(frame, side);
      const Input use = step.in[side];
      for (size_t at = start; at < start + length && in != out; at += lanes) {
        std::memcpy(out + at, in + ((at >> use.shift) & use.keep), lanes * sizeof(uint32_t));
      }
    }
  }
};

enum class Lanes : uint8_t { consecutive, equal, scattered };

template <class T, Lanes kind> struct Shuffled {
  template <int> static void run(const Step& step, Frame& frame) {
    const Shuffle shuffle = step.get<Shuffle>();
    const auto* in = step.input<T>(frame, 0);
    auto* out = step.output<T>(frame);
    uint32_t from = 0;
    for (uint32_t group = 1, groups = (step.count + lanes - 1) / lanes; group <= groups; ++group, out += lanes) {
      const T* source = in + from;
      const T first = *source;
#pragma omp simd
      for (size_t lane = 0; lane < lanes; ++lane) {
        if constexpr (kind == Lanes::equal) {
          out[lane] = first;
        } else {
          out[lane] = source[kind == Lanes::consecutive ? static_cast<ptrdiff_t>(lane)
                                                        : static_cast<int32_t>(shuffle.within[lane])];
        }
      }
      from += shuffle.carry[std::countr_zero(group)];
    }
  }
};

template <Lanes kind> Routine shuffled(bool wide) {
  return wide ? vectorised<Shuffled<uint64_t, kind>>() : vectorised<Shuffled<uint32_t, kind>>();
}

template <class T> void gather(const Step& step, Frame& frame) {
  const auto* in = step.input<T>(frame, 0);
  const auto* index = step.input<uint32_t>(frame, 1);
  auto* out = step.output<T>(frame);
  for (uint32_t at = 0; at < std::max(step.count, lanes); ++at) {
    out[at] = in[index[at & (step.count - 1)]];
  }
}

void histogram(const Step& step, Frame& frame) {
  auto* bins = step.output<uint32_t>(frame);
  std::fill_n(bins, step.count, 0);
  for (const uint32_t bin : std::span(step.input<uint32_t>(frame, 0), step.get<uint64_t>())) {
    if (bin < step.count) {
      ++bins[bin];
    }
  }
  if (step.count == 1) {
    set(step, frame, bins[0]);
  }
}

} // namespace

Shuffle::Shuffle(std::span<const uint32_t> strides) {
  uint32_t travelled = 0;
  for (size_t bit = 0; bit < strides.size(); ++bit) {
    if (bit >= lane_bits) {
      carry[bit - lane_bits] = strides[bit] - travelled;
      travelled += strides[bit];
      continue;
    }
    for (uint32_t lane = 0; lane < lanes; ++lane) {
      within[lane] += ((lane >> bit) & 1) * strides[bit];
    }
  }
}

Routine Shuffle::routine(bool wide) const {
  if (within[lanes - 1] == 0) {
    return shuffled<Lanes::equal>(wide);
  }
  const bool consecutive = within[1] == 1 && within[2] == 2 && within[4] == 4 && within[8] == 8;
  return consecutive ? shuffled<Lanes::consecutive>(wide) : shuffled<Lanes::scattered>(wide);
}

Routine constant_routine(bool wide) { return wide ? constant<uint64_t> : constant<uint32_t>; }
Routine argument_routine(bool wide) { return wide ? argument<uint64_t> : argument<uint32_t>; }
Routine program_id_routine() { return vectorised<ProgramId>(); }
Routine program_count_routine() {
  return [](const Step& step, Frame& frame) { set(step, frame, frame.grid[step.get<uint64_t>()]); };
}
Routine iota_routine() { return vectorised<Iota>(); }
Routine copy_routine(bool wide) { return wide ? vectorised<Copy<uint64_t>>() : vectorised<Copy<uint32_t>>(); }
Routine select_runs_routine() { return vectorised<SelectRuns>(); }
Routine gather_routine(bool wide) { return wide ? gather<uint64_t> : gather<uint32_t>; }
Routine histogram_routine() { return histogram; }

} // namespace ingot::tile
