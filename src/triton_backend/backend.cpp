// The entry points of libtriton_ingot.so. The server decides which requests come together; Ingot's batcher checks each,
// joins those that can be joined, and keeps a failure to the request that caused it.

#include <algorithm>
#include <chrono>
#include <filesystem>
#include <map>

#include "batch/admission.hpp"
#include "batch/lane.hpp"
#include "package/package.hpp"
#include "triton_backend/exchange.hpp"

namespace ingot::triton {
namespace {

using Message = std::unique_ptr<TRITONSERVER_Message, TRITONSERVER_Error* (*)(TRITONSERVER_Message*)>;

std::string config_of(TRITONBACKEND_Model* handle) {
  TRITONSERVER_Message* given = nullptr;
  check(TRITONBACKEND_ModelConfig(handle, 1, &given));
  const Message message(given, TRITONSERVER_MessageDelete);
  const char* json = nullptr;
  std::size_t bytes = 0;
  check(TRITONSERVER_MessageSerializeToJson(given, &json, &bytes));
  return {json, bytes};
}

std::size_t find_entry(const Plan& plan, const std::string& name) {
  const auto found = std::ranges::find(plan.entries, name.empty() ? "forward" : name, &Entry::name);
  if (found == plan.entries.end() && !name.empty()) {
    fail(Fault::argument, "the package has no entry '", name, "'");
  }
  return found != plan.entries.end() ? static_cast<std::size_t>(found - plan.entries.begin()) : 0;
}

/// One version of a model in the repository.
class Model {
public:
  explicit Model(TRITONBACKEND_Model* handle) : config_(config_of(handle)) {
    TRITONBACKEND_ArtifactType kind = TRITONBACKEND_ARTIFACT_FILESYSTEM;
    const char* repository = nullptr;
    std::uint64_t version = 0;
    bool complete = false;
    check(TRITONBACKEND_ModelRepository(handle, &kind, &repository));
    check(TRITONBACKEND_ModelVersion(handle, &version));
    check(TRITONBACKEND_ModelAutoCompleteConfig(handle, &complete));
    folder_ = std::filesystem::path(repository) / std::to_string(version);

    // Every plan has the same entries, and reading one needs no device.
    const Package package(folder_ / config_.file);
    const Plan plan = package.read_plan(package.manifest().targets.at(0));
    const Entry& entry = plan.entries[find_entry(plan, config_.entry)];
    if (complete) {
      const std::string json = completed(config_of(handle), entry);
      TRITONSERVER_Message* made = nullptr;
      check(TRITONSERVER_MessageNewFromSerializedJson(&made, json.data(), json.size()));
      const Message message(made, TRITONSERVER_MessageDelete);
      check(TRITONBACKEND_ModelSetConfig(handle, 1, made));
    }
    first_ = check_config(config_of(handle), entry);
  }

  /// The instances on one device share its weights.
  std::shared_ptr<run::Model> on(std::optional<device::Id> device) {
    const std::scoped_lock lock(mutex_);
    std::weak_ptr<run::Model>& known = loaded_[device ? static_cast<int>(device->kind) + (100 * device->index) : 0];
    std::shared_ptr<run::Model> model = known.lock();
    if (!model) {
      run::Options options{.device = device};
      options.weights.assign(config_.weights.empty() ? 0 : 1, folder_ / config_.weights);
      known = model = std::make_shared<run::Model>(folder_ / config_.file, options);
    }
    if (model->stateful(entry_in(*model)) || !model->plan().world.communicators.empty() ||
        !model->host_functions().names().empty()) {
      fail(Fault::argument, "this back end serves no entry with state, and no package with collectives or host ops");
    }
    return model;
  }
  [[nodiscard]] std::size_t entry_in(const run::Model& model) const { return find_entry(model.plan(), config_.entry); }
  [[nodiscard]] FirstAxis first_axis() const { return first_; }

private:
  Config config_;
  std::filesystem::path folder_;
  FirstAxis first_ = FirstAxis::plain;
  std::mutex mutex_;
  std::map<int, std::weak_ptr<run::Model>> loaded_;
};

std::uint64_t now() {
  return static_cast<std::uint64_t>(
      std::chrono::nanoseconds(std::chrono::steady_clock::now().time_since_epoch()).count());
}

class Instance {
public:
  Instance(Model& model, std::optional<device::Id> device)
      : model_(model.on(device)), first_(model.first_axis()), index_(model.entry_in(*model_)),
        entry_(model_->plan().entries[index_]), interface_(entry_),
        limits_(entry_, batch::kUnlimited, batch::Policy().max_tokens), admission_(*model_, index_),
        lane_(*model_, index_, counters_, false) {}

  /// If it throws, it has taken none of the requests.
  void execute(TRITONBACKEND_ModelInstance* handle, std::span<TRITONBACKEND_Request*> requests) {
    const std::uint64_t start = now();
    std::deque<Exchange> exchanges;
    for (TRITONBACKEND_Request* request : requests) {
      exchanges.emplace_back(request, interface_, first_, model_->environment().device.info().id);
    }
    std::vector<batch::Group> groups;
    std::uint64_t rows = 0;
    for (Exchange& exchange : exchanges) {
      try {
        exchange.read();
        admission_.admit(exchange.request());
        if (std::ranges::none_of(groups, [&](batch::Group& group) { return group.add(exchange.request(), limits_); })) {
          groups.emplace_back(entry_, exchange.request());
        }
        rows += exchange.rows();
      } catch (...) {
        exchange.request().error = std::current_exception();
      }
    }
    const std::uint64_t compute_start = now();
    for (const batch::Group& group : groups) {
      lane_.run(group);
    }
    const std::uint64_t compute_end = now();
    if (rows != 0) {
      log_failure(TRITONBACKEND_ModelInstanceReportBatchStatistics(handle, rows, start, compute_start, compute_end,
                                                                   compute_end));
    }
    for (Exchange& exchange : exchanges) {
      const bool success = exchange.respond();
      log_failure(TRITONBACKEND_ModelInstanceReportStatistics(handle, exchange.handle(), success, start, compute_start,
                                                              compute_end, now()));
      log_failure(TRITONBACKEND_RequestRelease(exchange.handle(), TRITONSERVER_REQUEST_RELEASE_ALL));
    }
  }

private:
  std::shared_ptr<run::Model> model_;
  FirstAxis first_;
  std::size_t index_;
  const Entry& entry_;
  serve::Interface interface_;
  batch::Limits limits_;
  batch::Admission admission_;
  batch::Counters counters_;
  batch::Lane lane_;
};

template <class Body> TRITONSERVER_Error* guarded(Body body) noexcept {
  try {
    body();
    return nullptr;
  } catch (...) {
    return error_of(std::current_exception());
  }
}

template <class State, class Handle> State* state_of(Handle* handle, TRITONSERVER_Error* (*get)(Handle*, void**)) {
  void* state = nullptr;
  check(get(handle, &state));
  return static_cast<State*>(state);
}

} // namespace

TRITONSERVER_Error* error_of(const std::exception_ptr& thrown) noexcept {
  try {
    std::rethrow_exception(thrown);
  } catch (const Error& error) {
    const bool invalid =
        error.fault() == Fault::input || error.fault() == Fault::check || error.fault() == Fault::argument;
    return TRITONSERVER_ErrorNew(invalid ? TRITONSERVER_ERROR_INVALID_ARG : TRITONSERVER_ERROR_INTERNAL, error.what());
  } catch (const std::bad_alloc&) {
    return TRITONSERVER_ErrorNew(TRITONSERVER_ERROR_UNAVAILABLE, "out of host memory");
  } catch (const std::exception& error) {
    return TRITONSERVER_ErrorNew(TRITONSERVER_ERROR_INTERNAL, error.what());
  }
}

} // namespace ingot::triton

using namespace ingot;
using namespace ingot::triton;

TRITONSERVER_Error* TRITONBACKEND_Initialize(TRITONBACKEND_Backend* /*backend*/) {
  return guarded([] {
    std::uint32_t major = 0;
    std::uint32_t minor = 0;
    triton::check(TRITONBACKEND_ApiVersion(&major, &minor));
    if (major != kApiMajor || minor < kApiMinor) {
      fail(Fault::argument, "expected version ", kApiMajor, '.', kApiMinor,
           " of the back-end API or a later minor one, got ", major, '.', minor);
    }
  });
}

TRITONSERVER_Error* TRITONBACKEND_ModelInitialize(TRITONBACKEND_Model* model) {
  return guarded([&] { triton::check(TRITONBACKEND_ModelSetState(model, new triton::Model(model))); });
}

TRITONSERVER_Error* TRITONBACKEND_ModelFinalize(TRITONBACKEND_Model* model) {
  return guarded([&] { delete state_of<triton::Model>(model, TRITONBACKEND_ModelState); });
}

TRITONSERVER_Error* TRITONBACKEND_ModelInstanceInitialize(TRITONBACKEND_ModelInstance* instance) {
  return guarded([&] {
    TRITONBACKEND_Model* model = nullptr;
    TRITONSERVER_InstanceGroupKind kind = TRITONSERVER_INSTANCEGROUPKIND_CPU;
    std::int32_t index = 0;
    triton::check(TRITONBACKEND_ModelInstanceModel(instance, &model));
    triton::check(TRITONBACKEND_ModelInstanceKind(instance, &kind));
    triton::check(TRITONBACKEND_ModelInstanceDeviceId(instance, &index));
    std::optional<device::Id> device; // KIND_MODEL leaves it to the package.
    if (kind == TRITONSERVER_INSTANCEGROUPKIND_CPU || kind == TRITONSERVER_INSTANCEGROUPKIND_GPU) {
      device = kind == TRITONSERVER_INSTANCEGROUPKIND_GPU ? device::Id{device::Kind::cuda, index} : device::Id{};
    }
    auto& owner = *state_of<triton::Model>(model, TRITONBACKEND_ModelState);
    triton::check(TRITONBACKEND_ModelInstanceSetState(instance, new Instance(owner, device)));
  });
}

TRITONSERVER_Error* TRITONBACKEND_ModelInstanceFinalize(TRITONBACKEND_ModelInstance* instance) {
  return guarded([&] { delete state_of<Instance>(instance, TRITONBACKEND_ModelInstanceState); });
}

TRITONSERVER_Error* TRITONBACKEND_ModelInstanceExecute(TRITONBACKEND_ModelInstance* instance,
                                                       TRITONBACKEND_Request** requests, std::uint32_t count) {
  return guarded(
      [&] { state_of<Instance>(instance, TRITONBACKEND_ModelInstanceState)->execute(instance, {requests, count}); });
}
