#pragma once

#include <span>
#include <utility>
#include <vector>

#include "python/arrays.hpp"

namespace ingot::python {

/// The caller's own arrays for the outputs of one call. Needs the GIL; every failure is Fault::input.
class Destinations {
public:
  /// `arrays` is a list with an array or None for each output. They stay valid while `keep` holds what this adds to it.
  void set(nb::handle arrays, std::size_t output_count, Libraries& libraries, ingot_device device,
           std::vector<nb::object>& keep);
  void clear();

  [[nodiscard]] bool has(std::size_t index) const { return index < given_.size() && given_[index].array.is_valid(); }
  [[nodiscard]] std::span<const Library* const> libraries() const { return libraries_; }
  /// For the call's options. They have no data, so each output comes to the allocator with its shape; but the engine
  /// checks that their memory overlaps nothing else.
  [[nodiscard]] std::span<const ingot_buffer> buffers() const { return buffers_; }

  /// The array for an output and its address, after checking its dtype and sizes.
  std::pair<nb::object, void*> take(std::size_t index, const ingot_tensor& like);
  /// Refuses an array whose output was no tensor.
  void check_all_taken() const;

private:
  struct Given {
    nb::object array;
    ingot_tensor tensor{};
    bool taken = false;
  };

  std::vector<Given> given_;
  std::vector<const Library*> libraries_;
  std::vector<ingot_buffer> buffers_;
};

} // namespace ingot::python
