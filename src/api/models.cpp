#include "api/boundary.hpp"
#include "device/registry.hpp"
#include "run/tensor.hpp"

using namespace ingot;
using namespace ingot::api;

namespace {

run::Model& model_of(const ingot_model* handle) { return *required(handle, "model").model; }

std::vector<std::string> paths_of(const char* const* given, std::size_t count, const char* name) {
  std::vector<std::string> paths;
  for (const char* path : required(given, count, name)) {
    paths.emplace_back(&required(path, "path"));
  }
  return paths;
}

run::Options options_of(const ingot_load_options& given) {
  run::Options options;
  if (given.device != nullptr) {
    options.device = device::parse_id(given.device);
  }
  options.weights = paths_of(given.weight_shards, given.weight_shard_count, "weight_shards");
  if (given.weights != nullptr && *given.weights != '\0') {
    options.weights.emplace(options.weights.begin(), given.weights);
  }
  options.graphs = given.no_graphs == 0;
  options.reuse = given.no_reuse == 0;
  options.map_weights = given.map_weights != 0;
  const auto bound = [](std::uint64_t value, auto& option) {
    if (value != 0) {
      option = static_cast<std::remove_reference_t<decltype(option)>>(std::min<std::uint64_t>(value, INT64_MAX));
    }
  };
  bound(given.max_graphs, options.max_graphs);
  bound(given.max_contexts, options.max_contexts);
  bound(given.max_memory, options.max_memory);
  return options;
}

void destroy(run::Model* model) {
  if (!model->lost_to_fork()) {
    run::Model::destroy(model);
  }
}

template <class Item> const Item& at(const std::vector<Item>& items, std::size_t index) {
  if (index >= items.size()) {
    fail(Fault::argument, "expected an index below ", items.size(), ", got ", index);
  }
  return items[index];
}

} // namespace

ingot_status ingot_model_load(const char* path, const ingot_load_options* options, ingot_model** model) {
  return guarded(nullptr, [&] {
    required(model, "model") = nullptr;
    auto handle = std::make_unique<ingot_model>();
    handle->model = {new run::Model(&required(path, "path"), options_of(read_options(options))), destroy};
    for (const Entry& entry : handle->model->plan().entries) {
      std::ranges::transform(entry.inputs, std::back_inserter(handle->input_names.emplace_back()), &std::string::c_str);
      std::vector<std::uint8_t>& written = handle->input_written.emplace_back(entry.inputs.size());
      for (const Variant& variant : entry.variants) {
        std::ranges::transform(variant.inputs, written, written.begin(),
                               [](const Input& input, std::uint8_t before) { return input.written || before != 0; });
      }
    }
    *model = handle.release();
  });
}

void ingot_model_destroy(ingot_model* model) { delete model; }

ingot_status ingot_model_describe(const ingot_model* model, ingot_model_info* info) {
  return guarded("model_describe", [&] {
    run::Model& loaded = model_of(model);
    const device::Info& device = loaded.environment().device.info();
    const auto& producer = loaded.manifest().producer;
    const auto torch = std::ranges::find_if(producer, [](const auto& program) { return program.first == "torch"; });
    write_info(info, {.device = run::to_api(device.id),
                      .device_name = device.name.c_str(),
                      .target = loaded.plan().target.c_str(),
                      .entry_count = loaded.plan().entries.size(),
                      .weight_count = loaded.manifest().weights.size(),
                      .host_function_count = loaded.host_functions().names().size(),
                      .host_functions = loaded.host_functions().names().data(),
                      .host_schemas = loaded.host_functions().schemas().data(),
                      .torch_version = torch != producer.end() ? torch->second.c_str() : ""});
  });
}

ingot_status ingot_model_entry(const ingot_model* model, size_t index, ingot_entry_info* info) {
  return guarded("model_entry", [&] {
    const Entry& entry = at(model_of(model).plan().entries, index);
    ingot_entry_info found{.name = entry.name.c_str(),
                           .input_count = entry.inputs.size(),
                           .input_names = model->input_names[index].data(),
                           .variant_count = entry.variants.size(),
                           .signature = entry.signature.c_str(),
                           .input_written = model->input_written[index].data()};
    for (const Variant& variant : entry.variants) {
      found.output_count = std::max(found.output_count, variant.outputs.size());
      found.random |= std::ranges::count(variant.symbols, Symbol::Source::seed, &Symbol::source) != 0 ? 1U : 0U;
    }
    write_info(info, found);
  });
}

ingot_status ingot_model_find_entry(const ingot_model* model, const char* name, size_t* index) {
  return guarded(nullptr, [&] {
    const std::vector<Entry>& entries = model_of(model).plan().entries;
    const auto found = std::ranges::find(entries, std::string_view(&required(name, "name")), &Entry::name);
    if (found == entries.end()) {
      std::string names;
      for (const Entry& entry : entries) {
        names += concat(names.empty() ? "'" : ", '", entry.name, "'");
      }
      fail(Fault::argument, "the model has no entry named '", name, "'; it has ", names);
    }
    required(index, "index") = static_cast<std::size_t>(found - entries.begin());
  });
}

ingot_status ingot_model_weight(const ingot_model* model, size_t index, ingot_weight_info* info) {
  return guarded("model_weight", [&] {
    const Weight& weight = at(model_of(model).manifest().weights, index);
    write_info(info, {.name = weight.name.c_str(),
                      .dtype = run::to_api(weight.dtype),
                      .ndim = static_cast<std::int32_t>(weight.sizes.size()),
                      .shape = weight.sizes.data(),
                      .state = weight.state ? 1U : 0U,
                      .derived = weight.derived ? 1U : 0U});
  });
}

ingot_status ingot_model_stats(const ingot_model* model, ingot_stats* stats) {
  return guarded("model_stats", [&] {
    const run::Counters& now = model_of(model).environment().counters;
    const auto of = [](const run::Counters::Counter& counter) { return static_cast<std::uint64_t>(counter.load()); };
    write_info(stats, {.calls = of(now.calls),
                       .graph_replays = of(now.graph_replays),
                       .graph_patches = of(now.graph_patches),
                       .graph_builds = of(now.graph_builds),
                       .patched_nodes = of(now.patched_nodes),
                       .direct_launches = of(now.direct_launches),
                       .graphs = of(now.graphs),
                       .contexts = of(now.contexts),
                       .weight_bytes = of(now.weight_bytes),
                       .state_bytes = of(now.state_bytes),
                       .arena_bytes = of(now.arena_bytes),
                       .graph_bytes = of(now.graph_bytes)});
  });
}

ingot_status ingot_model_seed(ingot_model* model, uint64_t seed) {
  return guarded("model_seed", [&] { model_of(model).seed(seed); });
}

ingot_status ingot_model_update_weights(ingot_model* model, const char* const* names, const ingot_tensor* tensors,
                                        size_t count, ingot_stream stream) {
  return ingot_state_update_weights(model, nullptr, names, tensors, count, stream);
}

ingot_status ingot_state_update_weights(ingot_model* model, ingot_state* state, const char* const* names,
                                        const ingot_tensor* tensors, size_t count, ingot_stream stream) {
  return guarded("update_weights", [&] {
    for (const char* name : required(names, count, "names")) {
      required(name, "name");
    }
    model_of(model).update_weights({names, count}, required(tensors, count, "tensors"), stream, state_of(state));
  });
}

ingot_status ingot_model_update_weights_from_files(ingot_model* model, const char* const* paths, size_t count) {
  return ingot_state_update_weights_from_files(model, nullptr, paths, count);
}

ingot_status ingot_state_update_weights_from_files(ingot_model* model, ingot_state* state, const char* const* paths,
                                                   size_t count) {
  return guarded("update_weights",
                 [&] { model_of(model).update_weights(Shards(paths_of(paths, count, "paths")), state_of(state)); });
}

ingot_status ingot_model_register(ingot_model* model, const char* name, ingot_host_function function, void* user) {
  return guarded(nullptr, [&] { model_of(model).register_function(&required(name, "name"), function, user); });
}
