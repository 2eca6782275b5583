#pragma once

#include <map>

#include "serve/repository.hpp"
#include "serve/settings.hpp"

namespace ingot::serve {

/// A state for each client of a package that has any. The id is all that guards one, so it must be too long to guess.
/// Thread-safe.
class Sequences {
public:
  struct Sequence {
    std::shared_ptr<Version> version; ///< the one that it began on; first, so that it is released last
    std::unique_ptr<run::State> state;
    bool busy = true;
    std::chrono::steady_clock::time_point used;
  };
  using All = std::map<std::pair<std::size_t, std::string>, std::shared_ptr<Sequence>>;

  /// A sequence, for the length of one request.
  class Turn {
  public:
    /// Throws a Refusal.
    Turn(Sequences& sequences, const std::shared_ptr<Version>& version, const std::string& id, bool start);
    Turn(const Turn&) = delete;
    Turn& operator=(const Turn&) = delete;
    ~Turn();

    const Sequence* operator->() const { return sequence_.get(); }
    /// The sequence ends with this turn, unless it is kept.
    void keep() { keep_ = true; }

  private:
    Sequences& sequences_;
    All::key_type key_;
    std::shared_ptr<Sequence> sequence_;
    bool keep_ = false;
  };

  explicit Sequences(const Settings& settings) : settings_(settings) {}

  /// Ends those that have been idle for too long.
  void expire();
  [[nodiscard]] std::size_t size() const;

private:
  const Settings& settings_;
  mutable std::mutex mutex_;
  All all_;
};

} // namespace ingot::serve
