#include "python/destinations.hpp"

#include <algorithm>

#include "base/error.hpp"
#include "run/tensor.hpp"

namespace ingot::python {

void Destinations::set(nb::handle arrays, std::size_t output_count, Libraries& libraries, ingot_device device,
                       std::vector<nb::object>& keep) {
  if (nb::len(arrays) > output_count) {
    fail(Fault::input, "out: expected at most ", output_count, " array(s), got ", nb::len(arrays));
  }
  for (const nb::handle array : arrays) {
    const std::string name = "out[" + std::to_string(given_.size()) + "]";
    Given& given = given_.emplace_back();
    if (array.is_none()) {
      continue;
    }
    const Library* library = libraries.find(array);
    if (library == nullptr) {
      fail(Fault::input, name, ": expected a plain array or None, got ", name_of_type(array));
    }
    const View view = library->view(array, name, keep);
    if (!run::is_on(view.tensor, {static_cast<device::Kind>(device.type), device.index})) {
      fail(Fault::input, name, ": expected device ", run::print(device), ", got ", run::print(view.tensor.device));
    }
    if (!view.writable) {
      fail(Fault::input, name, ": expected a writable array, got a read-only ", name_of_type(array));
    }
    if (!is_row_major(view.tensor)) {
      fail(Fault::input, name, ": expected a contiguous array, got sizes ", print_shape(run::sizes_of(view.tensor)),
           " with strides ", print_shape(run::view_of(view.tensor).strides));
    }
    library->mark_written(array);
    libraries_.push_back(library);
    given = {nb::borrow(array), view.tensor};
  }
  buffers_.resize(given_.size());
}

void Destinations::clear() {
  given_.clear();
  libraries_.clear();
  buffers_.clear();
}

std::pair<nb::object, void*> Destinations::take(std::size_t index, const ingot_tensor& like) {
  Given& given = given_[index];
  const ingot_tensor& tensor = given.tensor;
  if (!run::has_dtype(tensor, dtype_of(like, "the result")) ||
      !std::ranges::equal(run::sizes_of(tensor), run::sizes_of(like))) {
    fail(Fault::input, "out[", index, "]: expected ", run::print(like.dtype), print_shape(run::sizes_of(like)),
         ", got ", run::print(tensor.dtype), print_shape(run::sizes_of(tensor)));
  }
  given.taken = true;
  return {given.array, run::data_of(tensor)};
}

void Destinations::check_all_taken() const {
  for (std::size_t index = 0; index < given_.size(); ++index) {
    if (has(index) && !given_[index].taken) {
      fail(Fault::input, "out[", index, "]: expected None, since the call gave no tensor there, got an array");
    }
  }
}

} // namespace ingot::python
