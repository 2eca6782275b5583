#include <gtest/gtest.h>
#include <sys/resource.h>

#include <algorithm>
#include <csignal>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <random>

#include "base/error.hpp"
#include "base/text.hpp"
#include "package/crc32c.hpp"
#include "package/kind.hpp"
#include "package/package.hpp"
#include "package/write.hpp"

namespace ingot {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kPlan = R"({"target": "cpu", "kernels": [{"name": "k", "binary": "k0", "params": []}],
  "entries": [{"name": "forward", "inputs": [], "variants": [{"steps": []}]}]})";
constexpr std::string_view kWeight = "0123456789ab";

std::span<const std::byte> bytes_of(std::string_view text) { return std::as_bytes(std::span(text)); }
std::string text_of(std::span<const std::byte> bytes) {
  return {reinterpret_cast<const char*>(bytes.data()), bytes.size()};
}
StoredTensor floats(const char* name, std::string_view data = kWeight) {
  return {name, DType::float32, {std::ssize(data) / 4}, bytes_of(data)};
}

template <class Action> std::string refusal(Action action, Fault fault = Fault::package) {
  try {
    action();
  } catch (const Error& error) {
    EXPECT_EQ(error.fault(), fault) << error.what();
    return error.what();
  }
  return "";
}

testing::AssertionResult mentions(const std::string& message, std::string_view part) {
  return testing::AssertionResult(message.find(part) != std::string::npos) << "the message is: " << message;
}

class Files : public testing::Test {
protected:
  void SetUp() override { fs::create_directory(folder); }
  void TearDown() override { fs::remove_all(folder); }

  [[nodiscard]] std::string contents() const { return text_of(InputFile(path).read_first()); }
  void replace(const std::string& bytes) const {
    fs::remove(path);
    std::ofstream(path, std::ios::binary) << bytes;
  }
  void write_raw(const std::string& header, std::string_view data) const {
    const std::uint64_t length = header.size();
    replace(concat(text_of(std::as_bytes(std::span(&length, 1))), header, data));
  }
  void write_model(bool external = false) const {
    const std::string manifest = concat(
        R"({"targets": ["cpu"], "weights_file": "w.safetensors", "weights": [{"name": "w", "aliases": ["tied"],)",
        R"("dtype": "float32", "sizes": [3], "external": )", std::boolalpha, external, "}]}");
    std::vector tensors{blob("__ingot__/manifest", manifest), blob("__ingot__/plan/cpu", kPlan),
                        blob("__ingot__/kernel/k0", "code"), floats("empty", ""), blob("also empty", "")};
    if (!external) {
      tensors.push_back(floats("w"));
    }
    write_package(path, tensors);
  }
  /// What loading does.
  void load() const {
    const Package package(path);
    EXPECT_EQ(text_of(package.kernel(package.read_plan("cpu").kernels.at(0).binary)), "code");
    EXPECT_EQ(text_of(package.weight(0).read()), kWeight);
  }

  fs::path folder = fs::path(testing::TempDir()) / concat("ingot-", std::random_device()());
  std::string path = folder / "model.ingot";
};

TEST(Crc32c, MatchesTheStandardAndABitwiseLoop) {
  EXPECT_EQ(crc32c(bytes_of("123456789")), 0xE3069283);
  std::mt19937 random(1);
  std::vector<std::byte> data(300'000);
  std::ranges::generate(data, [&] { return static_cast<std::byte>(random()); });
  for (const std::size_t size : {0, 1, 7, 8, 9, 4099, 98'303, 98'304, 299'999}) {
    const auto bytes = std::span(data).subspan(1, size);
    std::uint32_t state = 0xFFFFFFFF;
    for (const std::byte byte : bytes) {
      state ^= std::to_integer<std::uint32_t>(byte);
      for (int bit = 0; bit < 8; ++bit) {
        state = (state >> 1) ^ ((state & 1) * 0x82F63B78);
      }
    }
    EXPECT_EQ(crc32c(bytes), ~state) << size;
    EXPECT_EQ(crc32c_portable(bytes), ~state) << size;
    EXPECT_EQ(crc32c(bytes.subspan(size / 3), crc32c(bytes.first(size / 3))), ~state) << size;
  }
}

TEST(PlainText, EscapesWhatCouldSteerATerminal) {
  EXPECT_EQ(plain_text("caf\xC3\xA9 \xF0\x9F\x99\x82"), "caf\xC3\xA9 \xF0\x9F\x99\x82");
  EXPECT_EQ(plain_text("a\x1B[2J\n\x7F\xC2\x9B\xE2\x80\xA8"), R"(a\x1b[2J\x0a\x7f\x9b\u2028)");
  EXPECT_EQ(plain_text("\xFF\xC0\x9B\xED\xA0\x80\xE2\x80"), R"(\xff\xc0\x9b\xed\xa0\x80\xe2\x80)");
  EXPECT_EQ(plain_text("a\nb\r", Newlines::keep), "a\nb\\x0d");
}

TEST_F(Files, TensorsComeBackAligned) {
  write_safetensors(path,
                    {blob("a\"\n", "xyz"), floats("b"), {"c", DType::int64, {}, bytes_of("12345678")}, floats("d", "")},
                    {{"key", "value"}});
  const SafetensorsFile file(path);
  ASSERT_EQ(file.tensors().size(), 4U);
  EXPECT_EQ(file.metadata().at("key"), "value");
  EXPECT_EQ(text_of(file.find("a\"\n")->read()), "xyz");
  EXPECT_EQ(text_of(file.find("b")->read()), kWeight);
  EXPECT_EQ(file.find("e"), nullptr);
  for (const FileTensor& tensor : file.tensors()) {
    EXPECT_EQ(tensor.offset % size_of(tensor.dtype), 0U) << tensor.name;
  }
}

TEST_F(Files, OffsetsPass4GiB) {
  write_raw(R"({"big": {"dtype": "U8", "shape": [5000000000], "data_offsets": [0, 5000000000]},
                "last": {"dtype": "U8", "shape": [3], "data_offsets": [5000000000, 5000000003]}})",
            "");
  fs::resize_file(path, fs::file_size(path) + 5'000'000'000);
  std::ofstream(path, std::ios::binary | std::ios::app) << "end";
  EXPECT_EQ(text_of(SafetensorsFile(path).find("last")->read()), "end");
}

TEST_F(Files, ABadContainerIsRefused) {
  const auto open = [&] { return SafetensorsFile(path); };
  const auto with_second = [&](const char* fields) {
    write_raw(concat(R"({"a": {"dtype": "U8", "shape": [4], "data_offsets": [0, 4]}, "b": {)", fields, "}}"),
              "12345678");
    return refusal(open);
  };
  EXPECT_TRUE(mentions(refusal(open), "No such file"));
  EXPECT_TRUE(mentions(refusal([&] { return SafetensorsFile(folder); }), "not a regular file"));
  EXPECT_EQ(with_second(R"("dtype": "F32", "shape": [], "data_offsets": [4, 8])"), "");
  EXPECT_TRUE(mentions(with_second(R"("dtype": "F32", "shape": [], "data_offsets": [2, 6])"), "'b' starts at byte 2"));
  EXPECT_TRUE(mentions(with_second(R"("dtype": "U8", "shape": [2], "data_offsets": [6, 8])"), "'b' starts at byte 6"));
  EXPECT_TRUE(mentions(with_second(R"("dtype": "U8", "shape": [2], "data_offsets": [4, 6])"), "2 stray byte"));
  EXPECT_TRUE(mentions(with_second(R"("dtype": "U8", "shape": [5], "data_offsets": [4, 9])"), "truncated"));
  EXPECT_TRUE(mentions(with_second(R"("dtype": "U8", "shape": [4], "data_offsets": [8, 4])"), "do not fit"));
  EXPECT_TRUE(
      mentions(with_second(R"("dtype": "F32", "shape": [4611686018427387905], "data_offsets": [4, 8])"), "do not fit"));
  EXPECT_TRUE(mentions(with_second(R"("dtype": "F4", "shape": [8], "data_offsets": [4, 8])"), "F4 is not supported"));
  replace("PK\x03\x04 a zip archive");
  EXPECT_TRUE(mentions(refusal(open), "no JSON header"));
  replace(std::string(8, '\xFF') + "{}");
  EXPECT_TRUE(mentions(refusal(open), "over the limit"));
}

TEST_F(Files, EveryTruncationAndEveryChangedByteIsRefused) {
  write_model();
  const auto load_and_verify = [&] {
    load();
    Package(path).verify();
  };
  ASSERT_EQ(refusal(load_and_verify), "");
  const std::string sound = contents();
  for (std::size_t at = 0; at < sound.size(); ++at) {
    replace(sound.substr(0, at));
    ASSERT_TRUE(mentions(refusal([&] { load(); }), "truncated")) << at;
    std::string changed = sound;
    changed[at] = static_cast<char>(changed[at] ^ (1 << at % 8));
    replace(changed);
    ASSERT_TRUE(mentions(refusal(load_and_verify), path)) << at;
  }
}

TEST_F(Files, LoadingChecksWhatItUses) {
  write_model();
  const std::string sound = contents();
  for (const auto& [part, name] : {std::pair<std::string_view, const char*>{kWeight, "'w'"},
                                   {"code", "kernel/k0"},
                                   {"forward", "plan/cpu"},
                                   {"tied", "manifest"}}) {
    replace(std::string(sound).replace(sound.find(part), 1, "_"));
    EXPECT_TRUE(mentions(refusal([&] { load(); }), name));
  }
}

TEST_F(Files, OtherVersionsFormatsAndTargetsAreNamed) {
  const auto with = [&](const Metadata& metadata) {
    write_safetensors(path, {floats("w")}, metadata);
    return refusal([&] { return Package(path); });
  };
  EXPECT_TRUE(
      mentions(with({{"format", "ingot"}, {"version", "2"}}), "version 2, but this runtime reads up to version 1"));
  EXPECT_TRUE(mentions(with({{"format", "ingot"}, {"version", "1x"}}), "version is '1x'"));
  EXPECT_TRUE(mentions(with({{"format", "ingot"}, {"version", "1"}}), "checksums' is missing"));
  EXPECT_TRUE(mentions(with({{"format", "pt"}}), "not an Ingot package"));
  write_model();
  EXPECT_TRUE(mentions(refusal([&] { return Package(path).read_plan("sm_90"); }), "no plan for sm_90, only for cpu"));
}

TEST_F(Files, ExternalWeightsAreFoundAndChecked) {
  write_model(true);
  Package package(path);
  const std::string beside = folder / "w.safetensors";
  const auto with = [&](std::vector<StoredTensor> tensors) {
    write_safetensors(beside, std::move(tensors));
    return refusal([&] { package.open_weights(); });
  };
  EXPECT_TRUE(mentions(refusal([&] { package.open_weights(); }), "w.safetensors: No such file"));
  EXPECT_TRUE(mentions(with({}), "'w' is missing"));
  EXPECT_TRUE(mentions(with({floats("w", "1234")}), "expected sizes [3], got [1]"));
  EXPECT_TRUE(mentions(with({floats("w"), floats("typo")}), "no weight named 'typo'"));
  EXPECT_TRUE(mentions(with({floats("w"), floats("tied", "ba9876543210")}), "'w' and 'tied' are one tied weight"));
  EXPECT_EQ(with({floats("w"), floats("tied")}), "");
  ASSERT_EQ(with({floats("tied", "ba9876543210")}), "");
  EXPECT_EQ(text_of(package.weight(0).read()), "ba9876543210");

  write_model();
  Package embedded(path);
  embedded.open_weights({beside});
  EXPECT_EQ(text_of(embedded.weight(0).read()), "ba9876543210");
}

TEST_F(Files, EveryChangedByteOfWrittenWeightsIsRefused) {
  write_model(true);
  const std::string package = path;
  path = folder / "w.safetensors";
  write_weights(path, {floats("w")});
  const auto verify = [&] {
    Package opened(package);
    opened.open_weights();
    opened.verify();
  };
  ASSERT_EQ(refusal(verify), "");
  const std::string sound = contents();
  for (std::size_t at = sound.size() - kWeight.size(); at < sound.size(); ++at) {
    replace(std::string(sound).replace(at, 1, "_"));
    EXPECT_TRUE(mentions(refusal(verify), "the checksum of 'w' does not match")) << at;
  }
}

TEST_F(Files, AFileThatChangesWhileItIsOpenIsRefused) {
  for (const bool truncate : {false, true}) {
    write_safetensors(path, {floats("w")});
    fs::last_write_time(path, fs::last_write_time(path) - std::chrono::hours(1));
    const SafetensorsFile file(path);
    if (truncate) {
      fs::resize_file(path, 10);
    } else {
      std::fstream(path, std::ios::in | std::ios::out).seekp(-1, std::ios::end) << '_';
    }
    EXPECT_TRUE(mentions(refusal([&] { return file.find("w")->read(); }), "changed while it was being read"));
  }
}

TEST_F(Files, KindsAreToldApart) {
  EXPECT_EQ(kind_of(path), FileKind::empty);
  write_model();
  EXPECT_EQ(kind_of(path), FileKind::package);
  fs::resize_file(path, 60);
  EXPECT_EQ(kind_of(path), FileKind::package);
  write_weights(path, {floats("output0")});
  EXPECT_EQ(kind_of(path), FileKind::weights);
  write_safetensors(path, {floats("output0"), blob("output1", "x")});
  EXPECT_EQ(kind_of(path), FileKind::outputs);
  write_safetensors(path, {floats("output0"), floats("w")});
  EXPECT_EQ(kind_of(path), FileKind::foreign);
  write_safetensors(path, {floats("w")}, {{"format", "pt"}});
  EXPECT_EQ(kind_of(path), FileKind::foreign);
  write_raw(R"({"output0":{"dtype":"U8","shape":[1],"data_offsets":[0,1]}})", "x");
  EXPECT_EQ(kind_of(path), FileKind::foreign);
  replace("short");
  EXPECT_EQ(kind_of(path), FileKind::foreign);
}

TEST_F(Files, AFailedWriteLeavesTheOldFileAlone) {
  replace("old");
  EXPECT_TRUE(mentions(refusal([&] { write_package(path, {floats("w"), floats("w")}); }, Fault::argument), "is taken"));
  EXPECT_TRUE(mentions(refusal([&] { write_package(folder / "no" / "file", {}); }), "No such file"));
  EXPECT_TRUE(mentions(refusal([&] { write_package(folder, {}); }), "not a regular file"));

  // As when the disk fills part-way.
  rlimit before{};
  ASSERT_EQ(getrlimit(RLIMIT_FSIZE, &before), 0);
  const rlimit small{100, before.rlim_max};
  const auto handler = std::signal(SIGXFSZ, SIG_IGN);
  setrlimit(RLIMIT_FSIZE, &small);
  const std::string message = refusal([&] { write_model(); });
  setrlimit(RLIMIT_FSIZE, &before);
  std::signal(SIGXFSZ, handler);
  EXPECT_TRUE(mentions(message, "File too large"));
  EXPECT_EQ(contents(), "old");
  EXPECT_EQ(std::distance(fs::directory_iterator(folder), {}), 1);
}

TEST_F(Files, AWriteKeepsLinksModesAndOpenReaders) {
  write_model();
  const Package open(path);
  const fs::perms mode = fs::perms::owner_read | fs::perms::owner_write;
  fs::permissions(path, mode);
  fs::create_symlink(path, folder / "link");
  write_safetensors(folder / "link", {floats("new")});
  EXPECT_TRUE(fs::is_symlink(folder / "link"));
  EXPECT_NE(SafetensorsFile(path).find("new"), nullptr);
  EXPECT_EQ(fs::status(path).permissions(), mode);
  EXPECT_EQ(text_of(open.weight(0).read()), kWeight);
}

} // namespace
} // namespace ingot
