// Loads the ranker that examples/demo.py exports, and scores one random batch. It needs no Python and no CUDA headers.
//
//   run_ranker ranker.ingot [batch]
#include <ingot/ingot.hpp>

#include <array>
#include <bit>
#include <cstdint>
#include <iostream>
#include <random>
#include <string>
#include <vector>

namespace {

constexpr std::int64_t kTables = 26;
constexpr std::int64_t kDenseFeatures = 16;
constexpr std::int64_t kMostIds = 39;

// A bfloat16 is the upper half of a float.
std::uint16_t to_bfloat16(float value) {
  return static_cast<std::uint16_t>(std::bit_cast<std::uint32_t>(value) >> 16U);
}
float from_bfloat16(std::uint16_t bits) { return std::bit_cast<float>(static_cast<std::uint32_t>(bits) << 16U); }

struct Request {
  std::vector<std::uint16_t> dense;
  std::vector<std::int64_t> ids;
  std::vector<std::int64_t> offsets;
};

Request random_request(std::int64_t batch, std::int64_t rows) {
  std::mt19937_64 random(static_cast<std::uint64_t>(batch));
  std::normal_distribution<float> feature;
  std::uniform_int_distribution<std::int64_t> length(1, kMostIds);
  std::uniform_int_distribution<std::int64_t> id(0, rows - 1);
  Request request;
  for (std::int64_t i = 0; i < batch * kDenseFeatures; ++i) {
    request.dense.push_back(to_bfloat16(feature(random)));
  }
  for (std::int64_t table = 0; table < kTables; ++table) {
    request.offsets.push_back(std::ssize(request.ids));
    for (std::int64_t bag = 0; bag < batch; ++bag) {
      for (std::int64_t left = length(random); left > 0; --left) {
        request.ids.push_back(id(random));
      }
      request.offsets.push_back(std::ssize(request.ids));
    }
  }
  return request;
}

std::int64_t table_rows(const ingot::Model& model) {
  for (std::size_t index = 0;; ++index) {
    const ingot_weight_info weight = model.weight(index);
    if (std::string(weight.name) == "tables.0") {
      return weight.shape[0];
    }
  }
}

void score(const std::string& path, std::int64_t batch) {
  const ingot::Model model(path);
  const ingot_device device = model.device();
  const Request request = random_request(batch, table_rows(model));

  const ingot::Memory dense(device, std::as_bytes(std::span(request.dense)));
  const ingot::Memory ids(device, std::as_bytes(std::span(request.ids)));
  const ingot::Memory offsets(device, std::as_bytes(std::span(request.offsets)));
  const std::array dense_shape{batch, kDenseFeatures};
  const std::array<std::int64_t, 1> ids_shape{std::ssize(request.ids)};
  const std::array offsets_shape{kTables, batch + 1};
  const std::array inputs{ingot::tensor_value(dense.data(), device, ingot::bfloat16, dense_shape),
                          ingot::tensor_value(ids.data(), device, ingot::int64, ids_shape),
                          ingot::tensor_value(offsets.data(), device, ingot::int64, offsets_shape)};

  const ingot::Results results = model(inputs);
  const ingot_tensor& scores = results.tensor(0);
  const auto values = ingot::to_host<std::uint16_t>(scores);
  std::cout << "scores: " << scores.shape[0] << " x " << scores.shape[1] << " x " << scores.shape[2] << ", starting";
  for (const std::uint16_t value : std::span(values).first(4)) {
    std::cout << ' ' << from_bfloat16(value);
  }
  std::cout << '\n';
}

} // namespace

int main(int argc, char** argv) {
  if (argc < 2 || argc > 3) {
    std::cerr << "usage: run_ranker ranker.ingot [batch]\n";
    return 2;
  }
  try {
    score(argv[1], argc == 3 ? std::stoll(argv[2]) : 32);
  } catch (const std::exception& error) {
    std::cerr << "run_ranker: " << error.what() << '\n';
    return 1;
  }
}
