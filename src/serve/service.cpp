#include "serve/service.hpp"

#include <charconv>

namespace ingot::serve {
namespace {

using Clock = std::chrono::steady_clock;

/// The segments of a target's path, each with its %XX escapes undone.
std::vector<std::string> segments_of(std::string_view target) {
  target = target.substr(0, target.find('?'));
  std::vector<std::string> segments;
  for (std::size_t at = 0; at < target.size() && target.front() == '/' && segments.size() < 8; ++at) {
    const char* const digits = target.data() + at + 1;
    std::uint8_t byte = 0;
    if (target[at] == '/') {
      segments.emplace_back();
    } else if (target[at] == '%' && at + 2 < target.size() &&
               std::from_chars(digits, digits + 2, byte, 16).ptr == digits + 2) {
      segments.back() += static_cast<char>(byte);
      at += 2;
    } else {
      segments.back() += target[at];
    }
  }
  if (!segments.empty() && segments.back().empty()) {
    segments.pop_back();
  }
  return segments;
}

bool is(std::span<const std::string> path, std::initializer_list<std::string_view> wanted) {
  return std::ranges::equal(path, wanted);
}

void expect_method(const HttpRequest& request, std::string_view method) {
  if (request.method != method && !(request.method == "HEAD" && method == "GET")) {
    refuse(405, "expected the method ", method);
  }
}

std::string describe(std::span<const Port> ports) {
  std::string json;
  for (const Port& port : ports) {
    json += concat(json.empty() ? "" : ",", R"({"name":)", json_text(port.name), R"(,"datatype":")",
                   datatype_of(port.dtype), R"(","shape":)", json_shape(port.shape), '}');
  }
  return '[' + json + ']';
}

std::string names_in(const Repository& repository) {
  std::string names;
  for (const auto& version : repository.versions()) {
    for (const Endpoint& endpoint : version->endpoints) {
      names += concat(names.empty() ? "'" : ", '", endpoint.name, "'");
    }
  }
  return names;
}

} // namespace

Service::Service(const Settings& settings, Repository& repository)
    : repository_(repository), site_{settings, [this](const HttpRequest& request) { return route(request); }},
      sequences_(settings) {}

void Service::reload() { metrics_.count_reloads(repository_.versions().size(), repository_.reload()); }

void Service::check_health(bool ready) const {
  if (lost_ || (ready && draining_)) {
    refuse(503, lost_ ? "the GPU's context is lost, and the server is about to exit" : "the server is shutting down");
  }
}

HttpResponse Service::route(const HttpRequest& request) {
  const std::vector<std::string> path = segments_of(request.target);
  if (path.size() >= 3 && is(std::span(path).first(2), {"v2", "models"})) {
    return route_model(request, std::span(path).subspan(2));
  }
  if (is(path, {"v2", "health", "live"}) || is(path, {"v2", "health", "ready"})) {
    expect_method(request, "GET");
    check_health(path.back() == "ready");
    return {concat(R"({")", path.back(), R"(":true})")};
  }
  if (is(path, {"v2"})) {
    expect_method(request, "GET");
    return {concat(R"({"name":"ingot","version":")", ingot_version(), R"(","extensions":["binary_tensor_data")",
                   site_.settings.max_sequences != 0 ? R"(,"sequence"]})" : "]}")};
  }
  if (is(path, {"metrics"})) {
    expect_method(request, "GET");
    return {metrics_.print(site_, repository_, sequences_.size()), {}, "text/plain; version=0.0.4; charset=utf-8"};
  }
  refuse(404, "there is nothing at this path; try /v2/models/NAME, where the models are ", names_in(repository_));
}

HttpResponse Service::route_model(const HttpRequest& request, std::span<const std::string> path) {
  const std::string& name = path.front();
  const std::shared_ptr<Version> version = repository_.find(name);
  if (!version) {
    refuse(404, "there is no model '", name.substr(0, 200), "'; the models are ", names_in(repository_));
  }
  const bool versioned = path.size() >= 3 && path[1] == "versions";
  if (versioned && path[2] != "1") {
    refuse(404, "the only version of a model is 1");
  }
  path = path.subspan(versioned ? 3 : 1);
  if (is(path, {"infer"})) {
    expect_method(request, "POST");
    const Clock::time_point began = Clock::now();
    try {
      HttpResponse response = infer(request, version, name);
      metrics_.count_inference(name, 200, Clock::now() - began);
      return response;
    } catch (const std::exception&) {
      metrics_.count_inference(name, current_refusal().status(), {});
      throw;
    }
  }
  if (!path.empty() && !is(path, {"ready"})) {
    refuse(404, "a model has its metadata, /ready and /infer, and nothing else");
  }
  expect_method(request, "GET");
  if (!path.empty()) {
    check_health(true);
    return {concat(R"({"name":)", json_text(name), R"(,"ready":true})")};
  }
  const Interface& interface = version->find(name)->interface;
  return {concat(R"({"name":)", json_text(name), R"(,"versions":["1"],"platform":"ingot","inputs":)",
                 describe(interface.inputs()), R"(,"outputs":)", describe(interface.outputs()), '}')};
}

HttpResponse Service::infer(const HttpRequest& request, const std::shared_ptr<Version>& version,
                            const std::string& name) {
  check_health(false);
  Inference inference(request);
  const InferenceRequest& given = inference.given();
  bool began = false;
  if (Endpoint& endpoint = *version->find(name); !endpoint.stateful && !(version->stateful && given.sequence)) {
    return run(inference, endpoint, nullptr, began);
  }
  Sequences::Turn turn(sequences_, version, given.sequence.value_or(""), given.sequence_start);
  try {
    Endpoint* endpoint = turn->version->find(name);
    if (endpoint == nullptr) {
      refuse(404, "the version of the package that this sequence began on has no model '", name, "'");
    }
    HttpResponse response = run(inference, *endpoint, turn->state.get(), began);
    if (!given.sequence_end) {
      turn.keep();
    }
    return response;
  } catch (const std::exception&) {
    if (!began && !given.sequence_start) {
      turn.keep();
      throw;
    }
    // The state may be half written, or ahead of what the client knows.
    const Refusal refusal = current_refusal();
    refuse(refusal.status(), refusal.what(), ". The sequence has ended");
  }
}

HttpResponse Service::run(Inference& inference, Endpoint& endpoint, run::State* state, bool& began) {
  batch::Request& request = inference.bind(endpoint.interface);
  request.state = state;
  try {
    endpoint.batcher.call(request);
  } catch (const std::exception& error) {
    began = request.error != nullptr;
    if (endpoint.batcher.counters().lost) {
      lost_ = true;
      refuse(503, error.what());
    }
    throw;
  }
  began = true;
  return inference.respond(endpoint.name, endpoint.interface);
}

} // namespace ingot::serve
