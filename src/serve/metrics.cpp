#include "serve/metrics.hpp"

#include <unistd.h>

#include <fstream>

#include "serve/log.hpp"

namespace ingot::serve {
namespace {

void introduce(std::ostream& out, std::string_view name, std::string_view type, std::string_view help) {
  out << "# HELP " << name << ' ' << help << "\n# TYPE " << name << ' ' << type << '\n';
}

void print_one(std::ostream& out, std::string_view name, std::string_view help, std::uint64_t value) {
  introduce(out, name, name.ends_with("_total") ? "counter" : "gauge", help);
  out << name << ' ' << value << '\n';
}

/// Such a string has no control characters, so its only escapes are the two that Prometheus has too.
std::string label(std::string_view model) { return "model=" + json_text(model); }

struct OfEndpoint {
  std::string_view name;
  std::string_view help;
  double (*get)(const Version&, const batch::Batcher&);
};

template <batch::Counters::Counter batch::Counters::* Member>
double counted(const Version& /*version*/, const batch::Batcher& batcher) {
  return static_cast<double>(batcher.counters().*Member);
}

constexpr auto kOfEndpoints = std::to_array<OfEndpoint>({
    {"ingot_batches_total", "Calls of the model that succeeded.", counted<&batch::Counters::calls>},
    {"ingot_batched_requests_total", "Requests in those calls.", counted<&batch::Counters::requests>},
    {"ingot_batched_rows_total", "Rows in those calls.", counted<&batch::Counters::rows>},
    {"ingot_batched_tokens_total", "Tokens in those calls, padding included.", counted<&batch::Counters::tokens>},
    {"ingot_batch_splits_total", "Batches that failed, and ran again in halves.", counted<&batch::Counters::splits>},
    {"ingot_queue_seconds_total", "Time that requests waited for their call.",
     [](const Version& version, const batch::Batcher& it) {
       return counted<&batch::Counters::queued_ns>(version, it) / 1e9;
     }},
    {"ingot_queue_requests", "Requests that are waiting now.",
     [](const Version& /*version*/, const batch::Batcher& it) { return static_cast<double>(it.waiting()); }},
    {"ingot_device_bytes", "Weights, states, temporaries and graphs of the model's package.",
     [](const Version& version, const batch::Batcher& /*batcher*/) {
       const run::Counters& held = version.model->environment().counters;
       return static_cast<double>(held.weight_bytes + held.state_bytes + held.charged_bytes);
     }},
});

std::uint64_t resident_bytes() {
  std::uint64_t pages = 0;
  std::ifstream("/proc/self/statm") >> pages >> pages;
  return pages * static_cast<std::uint64_t>(sysconf(_SC_PAGESIZE));
}

} // namespace

void Metrics::count_inference(const std::string& model, int status, std::chrono::nanoseconds time) {
  const double seconds = std::chrono::duration<double>(time).count();
  const std::scoped_lock lock(mutex_);
  Inferences& own = models_[model];
  ++own.statuses[status];
  if (status == 200) {
    ++own.buckets[static_cast<std::size_t>(std::ranges::lower_bound(kBounds, seconds) - kBounds.begin())];
    own.seconds += seconds;
  }
}

void Metrics::count_reloads(std::size_t all, std::size_t failed) {
  const std::scoped_lock lock(mutex_);
  reloads_ += all - failed;
  failed_reloads_ += failed;
}

void Metrics::print_inferences(std::ostream& out) const {
  const std::scoped_lock lock(mutex_);
  introduce(out, "ingot_requests_total", "counter", "Inference requests, by status.");
  for (const auto& [model, own] : models_) {
    for (const auto& [status, count] : own.statuses) {
      out << "ingot_requests_total{" << label(model) << ",code=\"" << status << "\"} " << count << '\n';
    }
  }
  introduce(out, "ingot_request_seconds", "histogram", "From a request's last byte until its response is ready.");
  for (const auto& [model, own] : models_) {
    std::uint64_t count = 0;
    for (std::size_t i = 0; i < own.buckets.size(); ++i) {
      out << "ingot_request_seconds_bucket{" << label(model) << ",le=\""
          << (i < kBounds.size() ? concat(kBounds[i]) : "+Inf") << "\"} " << (count += own.buckets[i]) << '\n';
    }
    out << "ingot_request_seconds_sum{" << label(model) << "} " << own.seconds << '\n';
    out << "ingot_request_seconds_count{" << label(model) << "} " << count << '\n';
  }
  print_one(out, "ingot_reloads_total", "Packages that were loaded anew.", reloads_);
  print_one(out, "ingot_reload_failures_total", "Packages whose old version was kept.", failed_reloads_);
}

std::string Metrics::print(const Site& site, const Repository& repository, std::size_t sequences) const {
  std::ostringstream out;
  out.precision(15);
  print_inferences(out);
  const std::vector<std::shared_ptr<Version>> versions = repository.versions();
  for (const OfEndpoint& metric : kOfEndpoints) {
    introduce(out, metric.name, metric.name.ends_with("_total") ? "counter" : "gauge", metric.help);
    for (const auto& version : versions) {
      for (const Endpoint& endpoint : version->endpoints) {
        out << metric.name << '{' << label(endpoint.name) << "} " << metric.get(*version, endpoint.batcher) << '\n';
      }
    }
  }
  introduce(out, "ingot_http_responses_total", "counter", "All responses, by status; 499 is one that was not taken.");
  for (std::size_t status = 0; status < site.responses.size(); ++status) {
    if (const std::uint64_t count = site.responses[status]; count != 0) {
      out << "ingot_http_responses_total{code=\"" << status << "\"} " << count << '\n';
    }
  }
  print_one(out, "ingot_connections", "Connections that are open.", site.connections);
  print_one(out, "ingot_buffered_bytes", "Memory of the requests and responses in flight.", site.budget.used);
  print_one(out, "ingot_sequences", "Sequences that hold a state.", sequences);
  print_one(out, "ingot_dropped_log_lines_total", "Lines that standard error had no room for.", dropped_log_lines());
  print_one(out, "process_resident_memory_bytes", "Resident memory size in bytes.", resident_bytes());
  return out.str();
}

} // namespace ingot::serve
