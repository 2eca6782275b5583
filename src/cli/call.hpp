#pragma once

#include <ingot/ingot.hpp>

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "cli/input_files.hpp"
#include "cli/options.hpp"
#include "plan/plan.hpp"

namespace ingot::cli {

/// The model that the options name, loaded on their device.
Model load_model(const Options& options);

/// One call of a model, with inputs from a file, ready to be made any number of times.
class Call {
public:
  Call(const Model& model, const Options& options);

  /// Returns when the device has finished.
  void run();

  [[nodiscard]] const std::string& entry() const { return entry_name_; }
  [[nodiscard]] ingot_stream stream() const { return stream_.get(); }
  /// By name, the inputs that the last call may have written.
  [[nodiscard]] std::map<std::string, ingot_value> written_inputs() const;
  [[nodiscard]] const Results& results() const { return results_; }

private:
  void read_inputs(const Entry& entry, std::span<const std::string> sources);
  ingot_value place(const StoredTensor& tensor, const Entry& entry, std::size_t index);

  const Model& model_;
  ingot_device device_;
  Stream stream_;
  std::size_t entry_ = 0;
  std::string entry_name_;
  std::optional<InputFiles> files_;
  std::vector<Memory> memory_;
  std::vector<ingot_value> inputs_;
  Results results_;
};

} // namespace ingot::cli
