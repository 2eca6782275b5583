#include "api/batchers.hpp"

#include "run/tensor.hpp"

using namespace ingot;
using namespace ingot::api;

struct ingot_reply {
  batch::Request request;
  std::vector<std::vector<std::byte>> memory;
};

namespace {

constexpr std::uint64_t kMostStreams = 64;
constexpr std::uint64_t kLongestDelay = 3'600'000'000;

batch::Policy policy_of(const ingot_batcher_options& given) {
  if (given.streams > kMostStreams || given.max_delay_us > kLongestDelay) {
    fail(Fault::argument, "expected at most ", kMostStreams, " streams and a delay of an hour, got ", given.streams,
         " and ", given.max_delay_us, " microseconds");
  }
  batch::Policy policy{.streams = given.streams, .sole_thread = given.sole_thread != 0};
  const auto bound = [](std::uint64_t value, std::int64_t& option) {
    option = value == 0 ? option : static_cast<std::int64_t>(std::min<std::uint64_t>(value, INT64_MAX));
  };
  bound(given.max_batch, policy.max_batch);
  bound(given.max_tokens, policy.max_tokens);
  if (given.max_delay_us != 0) {
    policy.max_delay = std::chrono::microseconds(given.max_delay_us);
  }
  return policy;
}

std::size_t stateless(const run::Model& model, std::size_t entry) {
  if (entry >= model.plan().entries.size()) {
    fail(Fault::argument, "expected an entry below ", model.plan().entries.size(), ", got ", entry);
  }
  if (model.stateful(entry)) {
    fail(Fault::argument, "entry '", model.plan().entries[entry].name, "' has state, which all requests would share");
  }
  return entry;
}

} // namespace

ingot_batcher::ingot_batcher(const ingot_model& handle, std::size_t entry, const ingot_batcher_options& options)
    : model(handle.model), batcher(*model, stateless(*model, entry), policy_of(options)) {}

ingot_status ingot_batcher_create(ingot_model* model, size_t entry, const ingot_batcher_options* options,
                                  ingot_batcher** batcher) {
  return guarded("batcher_create", [&] {
    required(batcher, "batcher") = nullptr;
    *batcher = new ingot_batcher(required(model, "model"), entry, read_options(options));
  });
}

void ingot_batcher_destroy(ingot_batcher* batcher) {
  if (batcher != nullptr && !batcher->model->lost_to_fork()) {
    delete batcher;
  }
}

ingot_status ingot_batcher_describe(const ingot_batcher* batcher, ingot_batcher_stats* stats) {
  return guarded("batcher_describe", [&] {
    const batch::Counters& counted = required(batcher, "batcher").batcher.counters();
    const auto get = [](const batch::Counters::Counter& counter) { return static_cast<std::uint64_t>(counter.load()); };
    write_info(stats, {0, get(counted.calls), get(counted.requests), get(counted.rows), get(counted.tokens),
                       get(counted.splits)});
  });
}

ingot_status ingot_reply_create(ingot_reply** reply) {
  return guarded("reply_create", [&] {
    ingot_reply*& created = required(reply, "reply");
    created = std::make_unique<ingot_reply>().release();
  });
}

void ingot_reply_destroy(ingot_reply* reply) { delete reply; }

size_t ingot_reply_count(const ingot_reply* reply) { return reply != nullptr ? reply->request.outputs.size() : 0; }

const ingot_value* ingot_reply_values(const ingot_reply* reply) {
  return reply != nullptr ? reply->request.outputs.data() : nullptr;
}

ingot_status ingot_batcher_call(ingot_batcher* batcher, const ingot_value* inputs, size_t input_count,
                                ingot_reply* reply) {
  const ingot_status status = guarded(nullptr, [&] {
    batch::Request& request = required(reply, "reply").request;
    request.inputs = required(inputs, input_count, "inputs");
    request.place = [reply](std::size_t index, ingot_tensor& output) {
      reply->memory.resize(reply->request.outputs.size());
      reply->memory[index].resize(static_cast<std::size_t>(batch::bytes_of(output)));
      output.data = reply->memory[index].data();
    };
    required(batcher, "batcher").batcher.call(request);
  });
  if (status != INGOT_OK && reply != nullptr) {
    reply->request.outputs.clear();
  }
  return status;
}
