#include "python/runtime.hpp"

#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "base/error.hpp"
#include "python/bindings.hpp"
#include "python/plain_array.hpp"
#include "python/signals.hpp"
#include "python/threads.hpp"

namespace ingot::python {
namespace {

using Path = std::filesystem::path;

ingot_state* handle_of(const State* state) { return state == nullptr ? nullptr : state->get(); }

nb::object to_python(const ingot_value& value) {
  switch (value.kind) {
  case INGOT_TENSOR:
    return nb::cast(PlainArray(value.as.tensor));
  case INGOT_INT:
    return nb::int_(value.as.integer);
  case INGOT_FLOAT:
    return nb::float_(value.as.real);
  case INGOT_BOOL:
    return nb::bool_(value.as.integer != 0);
  case INGOT_STRING:
    return nb::str(value.as.string);
  case INGOT_LIST: {
    nb::list items;
    for (const ingot_value& item : std::span(value.as.list.items, value.as.list.count)) {
      items.append(to_python(item));
    }
    return items;
  }
  default:
    return nb::none();
  }
}

nb::dict stats_of(const Runtime& runtime) {
  const ingot_stats stats = unlocked([&] { return runtime.model().stats(); });
  nb::dict dict;
  for (const auto& [name, value] : {std::pair{"calls", stats.calls},
                                    {"graph_replays", stats.graph_replays},
                                    {"graph_patches", stats.graph_patches},
                                    {"graph_builds", stats.graph_builds},
                                    {"patched_nodes", stats.patched_nodes},
                                    {"direct_launches", stats.direct_launches},
                                    {"graphs", stats.graphs},
                                    {"contexts", stats.contexts},
                                    {"weight_bytes", stats.weight_bytes},
                                    {"state_bytes", stats.state_bytes},
                                    {"arena_bytes", stats.arena_bytes},
                                    {"graph_bytes", stats.graph_bytes}}) {
    dict[name] = value;
  }
  return dict;
}

std::vector<const char*> texts_of(const std::vector<Path>& paths) {
  std::vector<const char*> texts;
  texts.reserve(paths.size());
  for (const Path& path : paths) {
    texts.push_back(path.c_str());
  }
  return texts;
}

void update_from_files(const Runtime& runtime, const std::vector<Path>& paths, const State* state) {
  unlocked([&] { runtime.model().update_weights(texts_of(paths), handle_of(state)); });
}

} // namespace

Runtime::Runtime(const std::string& path, const ingot_load_options& options, nb::object host)
    : model_(unlocked([&] { return Model(path, options); })), device_(model_.device()), libraries_(device_),
      host_(std::move(host)) {
  const ingot_model_info info = model_.info();
  for (const char* name : std::span(info.host_functions, info.host_function_count)) {
    model_.register_function(name, call_host, this);
  }
}

const char* Runtime::call_host(void* runtime, const ingot_host_call* call) {
  if (ActiveCall::current() == nullptr) {
    return "Python serves host functions only during a call";
  }
  ActiveCall& active = *ActiveCall::current();
  const nb::gil_scoped_acquire locked;
  try {
    const ingot_value list{INGOT_LIST, {.list = {call->arguments, call->argument_count}}};
    static_cast<Runtime*>(runtime)->host_()(call->name, to_python(list), call->result_count, active.library().adapter(),
                                            reinterpret_cast<std::uintptr_t>(call->stream));
    return nullptr;
  } catch (...) {
    active.keep_exception();
    return "it raised a Python exception";
  }
}

bool Runtime::sole_thread() const { return sole_thread_ ? *sole_thread_ : is_sole_thread(); }

void Runtime::seed(std::uint64_t seed) {
  unlocked([&] { model_.seed(seed); });
  seeded_ = true;
}

void Runtime::update_weights(const nb::dict& arrays, const State* state) {
  std::vector<nb::object> keep;
  std::vector<const char*> names;
  std::vector<ingot_tensor> tensors;
  ingot_stream stream = nullptr;
  bool on_default_stream = false;
  for (const auto [key, array] : arrays) {
    if (!nb::isinstance<nb::str>(key)) {
      fail(Fault::input, "update_weights: expected names for keys, got ", name_of_type(key));
    }
    const char* name = names.emplace_back(nb::borrow<nb::str>(keep.emplace_back(nb::borrow(key))).c_str());
    const Library* library = libraries_.find(array);
    if (library == nullptr) {
      fail(Fault::input, "update_weights: expected an array for '", name, "', got ", name_of_type(array));
    }
    if (is_on(tensors.emplace_back(library->view(array, name, keep).tensor), device_)) {
      stream = library->is_torch() ? library->current_stream() : stream;
      on_default_stream |= !library->is_torch();
    }
  }
  unlocked([&] {
    if (on_default_stream && stream != nullptr) {
      check(ingot_stream_synchronize(device_, nullptr));
    }
    model_.update_weights(names, tensors, stream, handle_of(state));
  });
}

nb::dict Runtime::read_state(const State* state) const {
  Libraries on_host(host);
  const Library& library = on_host.fallback();
  nb::dict arrays;
  for (std::size_t i = 0, count = model_.info().weight_count; i < count; ++i) {
    const ingot_weight_info weight = model_.weight(i);
    if (weight.state != 0) {
      ingot_tensor tensor{.device = host, .ndim = weight.ndim, .dtype = weight.dtype, .shape = weight.shape};
      auto [array, data] = library.allocate(tensor);
      tensor.data = data;
      unlocked([&] { model_.read(weight.name, tensor, handle_of(state)); });
      arrays[weight.name] = array;
    }
  }
  return arrays;
}

void bind_runtime(nb::module_& module) {
  using nb::literals::operator""_a;
  const nb::class_<State> state_class(module, "State");
  nb::class_<Runtime>(module, "Runtime")
      .def(
          "__init__",
          [](Runtime* self, const Path& path, const std::optional<std::string>& device,
             const std::optional<std::vector<Path>>& weights, bool graphs, nb::object host, std::uint64_t max_memory,
             std::uint64_t max_contexts, std::uint64_t max_graphs, bool map_weights) {
            const std::vector<const char*> shards = weights ? texts_of(*weights) : std::vector<const char*>();
            const ingot_load_options options{.device = device ? device->c_str() : nullptr,
                                             .no_graphs = graphs ? 0U : 1U,
                                             .max_graphs = max_graphs,
                                             .max_contexts = max_contexts,
                                             .max_memory = max_memory,
                                             .weight_shards = shards.data(),
                                             .weight_shard_count = shards.size(),
                                             .map_weights = map_weights ? 1U : 0U};
            new (self) Runtime(path, options, std::move(host));
          },
          "path"_a, "device"_a.none(), "weights"_a.none(), "graphs"_a, "host"_a, "max_memory"_a = 0,
          "max_contexts"_a = 0, "max_graphs"_a = 0, "map_weights"_a = false)
      .def("device", [](const Runtime& self) { return self.model().info().device_name; })
      .def("target", [](const Runtime& self) { return self.model().info().target; })
      .def("entries",
           [](const Runtime& self) {
             nb::list names;
             for (std::size_t i = 0; i < self.model().info().entry_count; ++i) {
               names.append(self.model().entry(i).name);
             }
             return names;
           })
      .def("host_functions",
           [](const Runtime& self) {
             const ingot_model_info info = self.model().info();
             nb::dict schemas;
             for (std::size_t i = 0; i < info.host_function_count; ++i) {
               schemas[info.host_functions[i]] = info.host_schemas[i];
             }
             return schemas;
           })
      .def("stats", stats_of)
      .def("seed", &Runtime::seed)
      .def("set_sole_thread", &Runtime::set_sole_thread, "sole"_a.none())
      .def("update_weights", &Runtime::update_weights, "arrays"_a, "state"_a.none())
      .def("update_weights_from_files", update_from_files, "paths"_a, "state"_a.none())
      .def("new_state", [](const Runtime& self) { return unlocked([&] { return self.model().new_state(); }); })
      .def(
          "reset_state",
          [](const Runtime& self, const State* state) {
            unlocked([&] { self.model().reset_state(handle_of(state)); });
          },
          "state"_a.none())
      .def("read_state", &Runtime::read_state, "state"_a.none());
}

} // namespace ingot::python
