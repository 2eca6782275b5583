#include "cli/input_files.hpp"

#include <algorithm>
#include <filesystem>

#include "base/error.hpp"

namespace ingot::cli {

InputFiles::InputFiles(std::span<const std::string> sources, std::span<const std::string> inputs,
                       std::span<const std::string> required) {
  for (const std::string& source : sources) {
    // Paths such as lr=0.1/in.safetensors have an equals sign of their own.
    std::error_code ignored;
    const std::size_t equals = std::filesystem::exists(source, ignored) ? std::string::npos : source.find('=');
    try {
      if (equals != std::string::npos) {
        add(source.substr(equals + 1), source.substr(0, equals), true);
        continue;
      }
      const std::string stem = std::filesystem::path(source).stem();
      const bool sole = sources.size() == 1 && required.size() == 1 && std::ranges::count(inputs, stem) == 0;
      add(source, sole ? required.front() : stem, false);
    } catch (const Error& error) {
      fail(Fault::input, "--inputs: ", error.what());
    }
  }
}

void InputFiles::add(const std::string& path, const std::string& name, bool name_is_given) {
  const InputFile file(path);
  const std::vector<std::byte> start = file.read_first(16);
  if (as_text(start).starts_with("PK\x03\x04")) {
    fail(Fault::input, path, ": expected a safetensors or .npy file, got a zip archive, as numpy.savez and torch.save ",
         "write. Unzip a .npz file, and give each .npy file in it");
  }
  if (!name_is_given && !is_npy(start) && !path.ends_with(".npy")) {
    const SafetensorsFile inputs(path);
    for (const FileTensor& tensor : inputs.tensors()) {
      tensors_[tensor.name] = {{tensor.name, tensor.dtype, tensor.sizes, bytes_.emplace_back(tensor.read())}, path};
    }
    return;
  }
  try {
    NpyArray array = read_npy(file.read_first());
    tensors_[name] = {{name, array.dtype, array.sizes, bytes_.emplace_back(std::move(array.bytes))}, path};
  } catch (const Error& error) {
    fail(Fault::input, path, ": ", error.what());
  }
}

} // namespace ingot::cli
