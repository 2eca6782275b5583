#pragma once

// How the ranks of the stand-in for NCCL talk: each message is a file, in a folder whose path is the unique id.

#include <atomic>
#include <filesystem>
#include <fstream>
#include <optional>
#include <string>
#include <thread>
#include <vector>

#include "base/error.hpp"

namespace ingot::fake {

class Mail {
public:
  Mail(std::filesystem::path folder, int rank, int size)
      : folder_(std::move(folder)), rank_(rank), sent_(static_cast<std::size_t>(size)), taken_(sent_.size()) {}

  void post(int to, const std::string& message) {
    const std::filesystem::path path = folder_ / concat(rank_, "-", to, "-", sent_[static_cast<std::size_t>(to)]++);
    const std::filesystem::path draft = path.string() + ".draft";
    std::ofstream(draft, std::ios::binary) << message;
    std::filesystem::rename(draft, path);
  }

  /// The next message from a rank, if it has come.
  std::optional<std::string> poll(int from) {
    int& number = taken_[static_cast<std::size_t>(from)];
    std::ifstream file(folder_ / concat(from, "-", rank_, "-", number), std::ios::binary);
    if (!file) {
      return std::nullopt;
    }
    ++number;
    return std::string(std::istreambuf_iterator<char>(file), {});
  }

  /// Like one of NCCL's kernels, it waits for ever unless it is aborted.
  std::optional<std::string> take(int from, const std::atomic<bool>& aborted) {
    for (; !aborted; std::this_thread::sleep_for(std::chrono::milliseconds(1))) {
      if (std::optional<std::string> message = poll(from)) {
        return message;
      }
    }
    return std::nullopt;
  }

private:
  std::filesystem::path folder_;
  int rank_;
  std::vector<int> sent_;
  std::vector<int> taken_;
};

} // namespace ingot::fake
