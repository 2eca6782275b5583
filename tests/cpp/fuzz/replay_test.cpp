#include <gtest/gtest.h>

#include <filesystem>

#include "fuzz/targets.hpp"
#include "package/input_file.hpp"

namespace ingot::fuzz {
namespace {

namespace fs = std::filesystem;

const fs::path kTestFolder = INGOT_TEST_FOLDER;

// A fuzzer whose seeds were all refused would explore nothing but refusals.
TEST(Fuzzers, AcceptEverySeedAndRefuseItsStartAlone) {
  for (const Target& target : kTargets) {
    int count = 0;
    for (const fs::directory_entry& entry :
         fs::directory_iterator(kTestFolder / (target.name == "npy" ? "arrays" : "packages"))) {
      const fs::path& file = entry.path();
      if (file.extension() != ".ingot" && file.extension() != ".npy") {
        continue;
      }
      for (const std::string& seed : seeds(target.name, file)) {
        const Bytes bytes = std::as_bytes(std::span(seed));
        EXPECT_TRUE(target.run(bytes)) << target.name << ' ' << file;
        EXPECT_FALSE(target.run(bytes.first(bytes.size() / 16))) << target.name << ' ' << file;
        ++count;
      }
    }
    EXPECT_GT(count, 0) << target.name;
  }
}

} // namespace
} // namespace ingot::fuzz
