// Communicators: NCCL's, and those whose collectives a Python object runs.

#include <nanobind/stl/string.h>

#include <cstring>

#include "base/error.hpp"
#include "plan/step.hpp"
#include "python/bindings.hpp"
#include "python/plain_array.hpp"
#include "python/runtime.hpp"

namespace ingot::python {
namespace {

/// Gives an ordinary exception's text, for the engine to add the step to. Others, such as Ctrl-C, pass as they are.
template <class Body> const char* calling_python(Body body) {
  thread_local std::string message;
  const nb::gil_scoped_acquire locked;
  try {
    try {
      body();
      return nullptr;
    } catch (nb::python_error& error) {
      if (!error.matches(PyExc_Exception)) {
        throw;
      }
      message = concat(name_of_type(error.value()), ": ", nb::str(error.value()).c_str());
      return message.c_str();
    }
  } catch (...) {
    if (ActiveCall::current() != nullptr) {
      ActiveCall::current()->keep_exception();
    }
    return "it was interrupted";
  }
}

template <class Item, class Convert> nb::list list_of(const Item* items, std::size_t count, Convert convert) {
  nb::list list;
  for (const Item& item : std::span(items, items != nullptr ? count : 0)) {
    list.append(convert(item));
  }
  return list;
}

struct Route {
  nb::object object; ///< an ingot.dist.routes.Route
  std::size_t size;
};

const char* start(void* user, const ingot_collective* collective) {
  return calling_python([&] {
    const auto& [object, size] = *static_cast<Route*>(user);
    const auto array = [](const ingot_tensor& tensor) { return nb::cast(PlainArray(tensor)); };
    const ingot_value& factor = collective->factor;
    object.attr("start")(collective->ticket, std::string(name_of(static_cast<CollectiveKind>(collective->kind))),
                         std::string(name_of(static_cast<Reduction>(collective->reduction))), collective->root,
                         list_of(collective->sends, collective->transfer_count, array),
                         list_of(collective->receives, collective->transfer_count, array),
                         list_of(collective->send_counts, size, std::identity()),
                         list_of(collective->receive_counts, size, std::identity()),
                         factor.kind == INGOT_TENSOR  ? array(factor.as.tensor)
                         : factor.kind == INGOT_FLOAT ? nb::cast(factor.as.real)
                                                      : nb::none(),
                         reinterpret_cast<std::uintptr_t>(collective->stream));
  });
}

const char* wait(void* user, std::uint64_t ticket, ingot_stream stream) {
  return calling_python(
      [&] { static_cast<Route*>(user)->object.attr("wait")(ticket, reinterpret_cast<std::uintptr_t>(stream)); });
}

void release(void* user) {
  const nb::gil_scoped_acquire locked;
  delete static_cast<Route*>(user);
}

Communicator routed(const Runtime& runtime, std::uint64_t rank, std::uint64_t size, nb::object object) {
  auto user = std::make_unique<Route>(std::move(object), size);
  const ingot_route route{sizeof(route), user.get(), start, wait, release};
  Communicator communicator({.device = runtime.device(), .rank = rank, .size = size, .route = &route});
  std::ignore = user.release();
  return communicator;
}

Communicator nccl(const Runtime& runtime, std::uint64_t rank, std::uint64_t size, const nb::bytes& bytes,
                  double timeout) {
  ingot_nccl_id id{};
  if (bytes.size() != sizeof(id)) {
    fail(Fault::argument, "expected an NCCL id of ", sizeof(id), " bytes, got ", bytes.size());
  }
  std::memcpy(&id, bytes.c_str(), sizeof(id));
  const nb::gil_scoped_release unlocked;
  return Communicator({.device = runtime.device(), .rank = rank, .size = size, .timeout = timeout, .nccl_id = &id});
}

nb::list communicators(const Runtime& runtime) {
  nb::list found;
  for (std::size_t i = 0; i < runtime.model().communicator_count(); ++i) {
    const ingot_communicator_info info = runtime.model().communicator(i);
    nb::list groups;
    for (std::size_t group = 0; group < info.group_count; ++group) {
      groups.append(list_of(info.ranks + (group * info.size), info.size, std::identity()));
    }
    found.append(nb::make_tuple(info.name, info.world_size, groups));
  }
  return found;
}

} // namespace

void bind_dist(nb::module_& module) {
  nb::class_<Communicator>(module, "Communicator")
      .def_static("routed", routed)
      .def_static("nccl", nccl)
      .def_static("new_nccl_id",
                  [] {
                    const ingot_nccl_id id = Communicator::new_nccl_id();
                    return nb::bytes(&id, sizeof(id));
                  })
      .def("failed", &Communicator::failed)
      .def("connect", [](const Communicator& self, const Runtime& runtime, const std::string& name, std::uint64_t rank,
                         std::uint64_t size) { runtime.model().connect(name, self, rank, size); });
  module.def("communicators", communicators);
}

} // namespace ingot::python
