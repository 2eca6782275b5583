#include "lm/steps.hpp"

#include <algorithm>

#include "base/error.hpp"
#include "run/tensor.hpp"

namespace ingot::lm {
namespace {

constexpr std::int64_t kRowFields = sizeof(Row) / sizeof(std::int64_t);
constexpr std::int64_t kWord = sizeof(std::int32_t);

/// What is special about a token of the vocabulary.
enum Flag : std::uint8_t { kStops = 1, kSuppressed = 2, kSuppressedFirst = 4 };

std::size_t entry_named(const run::Model& model, std::string_view name) {
  const std::vector<Entry>& entries = model.plan().entries;
  const auto found = std::ranges::find(entries, name, &Entry::name);
  if (found == entries.end()) {
    fail(Fault::package, "the package is damaged: it has no entry '", name, "'");
  }
  return static_cast<std::size_t>(found - entries.begin());
}

void mark(std::vector<std::uint8_t>& flags, const Tokens& tokens, std::uint8_t flag) {
  for (const std::int32_t token : tokens) {
    flags[static_cast<std::size_t>(token)] |= flag;
  }
}

bool is_output(std::span<const ingot_value> values, std::size_t index, DType dtype,
               std::initializer_list<std::int64_t> sizes) {
  return index < values.size() && values[index].kind == INGOT_TENSOR &&
         run::has_dtype(values[index].as.tensor, dtype) &&
         std::ranges::equal(run::sizes_of(values[index].as.tensor), sizes);
}

} // namespace

Steps::Steps(run::Model& model, const Description& description)
    : model_(model), description_(description), device_(model.environment().device),
      prefill_(entry_named(model, "prefill")), decode_(entry_named(model, "decode")),
      encode_(description.has_encoder() ? entry_named(model, "encode") : 0),
      stream_(device_.create_stream(), {&device_}),
      arrivals_(device_.allocate_pinned(std::int64_t{kAhead} * description.max_batch * kWord), {&device_}),
      rows_(zeros(description.max_batch * std::int64_t{sizeof(Row)})), reals_(zeros(3 * sizeof(float))),
      integers_(zeros(2 * sizeof(std::int64_t))), flags_(zeros(description.vocabulary)),
      seen_(zeros(description.max_batch * description.vocabulary)), tokens_(zeros(description.chunk * kWord)),
      source_(zeros(std::max<std::int64_t>({description.max_source_length, description.source_features, 1}) * kWord)) {
  std::ranges::generate(arrived_, [&] { return device_.make_fence(); });
  for (const CacheTensor& tensor : description.cache) {
    cache_.push_back(zeros(description.max_batch * tensor.row_bytes));
    std::vector<std::int64_t>& sizes = cache_sizes_.emplace_back(tensor.sizes);
    sizes.insert(sizes.begin(), 1);
  }
}

Steps::~Steps() { abandon(); }

void Steps::abandon() noexcept {
  received_ = queued_;
  try {
    const device::Scope scope(device_);
    device_.synchronize(stream_.get());
  } catch (const Error&) { // NOLINT(bugprone-empty-catch): the context is lost, and the next call says so.
  }
}

void Steps::upload(std::byte* to, std::span<const std::byte> bytes) {
  device_.copy({to, bytes.data(), std::ssize(bytes)}, stream_.get());
  // Most cards have set pageable memory aside by now. One that shares the host's page tables has not.
  if (device_.reads_late(bytes.data())) {
    device_.synchronize(stream_.get());
  }
}

device::Memory Steps::zeros(std::int64_t bytes) {
  device::Memory memory(device_, bytes);
  fill(device_, {memory.data(), bytes}, 0, stream_.get());
  return memory;
}

std::int64_t Steps::cache_bytes() const {
  std::int64_t bytes = 0;
  for (const device::Memory& memory : cache_) {
    bytes += memory.bytes();
  }
  return bytes;
}

void Steps::begin(const Request& request, std::span<const Row> rows, std::span<const Prompt> prompts) {
  const Sampling& sampling = request.sampling;
  batch_ = std::ssize(rows);
  sole_thread_ = request.sole_thread;
  upload(rows_.data(), std::as_bytes(rows));
  const std::array reals{static_cast<float>(sampling.temperature), static_cast<float>(sampling.top_p),
                         static_cast<float>(sampling.repetition_penalty)};
  upload(reals_.data(), std::as_bytes(std::span(reals)));
  const std::array integers{sampling.top_k, static_cast<std::int64_t>(request.seed)};
  upload(integers_.data(), std::as_bytes(std::span(integers)));
  std::vector<std::uint8_t> flags(static_cast<std::size_t>(description_.vocabulary));
  mark(flags, sampling.stop_tokens, kStops);
  mark(flags, description_.suppressed, kSuppressed);
  mark(flags, description_.suppressed_first, kSuppressedFirst);
  upload(flags_.data(), std::as_bytes(std::span(flags)));
  for (std::size_t row = 0; row < rows.size() && sampling.repetition_penalty != 1; ++row) {
    std::ranges::fill(flags, 0);
    mark(flags, prompts[row].tokens, 1);
    upload(seen_.data() + row * flags.size(), std::as_bytes(std::span(flags)));
  }
}

void Steps::clear(std::size_t row, bool all) {
  for (std::size_t index = 0; index < cache_.size(); ++index) {
    if (const CacheTensor& tensor = description_.cache[index]; all || tensor.recurrent) {
      const device::Extent extent{cache_[index].data() + static_cast<std::int64_t>(row) * tensor.row_bytes,
                                  tensor.row_bytes};
      fill(device_, extent, 0, stream_.get());
    }
  }
}

void Steps::add_input(std::byte* data, DType dtype, std::span<const std::int64_t> sizes) {
  inputs_.push_back({INGOT_TENSOR,
                     {.tensor = {data, run::to_api(device_.info().id), static_cast<std::int32_t>(sizes.size()),
                                 run::to_api(dtype), sizes.data(), nullptr, 0}}});
}

void Steps::call(std::size_t entry, std::size_t row, std::int64_t count, run::Results& results) {
  for (std::size_t index = 0; index < cache_.size(); ++index) {
    const CacheTensor& tensor = description_.cache[index];
    cache_sizes_[index].front() = count;
    add_input(cache_[index].data() + static_cast<std::int64_t>(row) * tensor.row_bytes, tensor.dtype,
              cache_sizes_[index]);
  }
  model_.call(entry, inputs_, {.stream = stream_.get(), .sole_thread = sole_thread_ ? 1U : 0U}, nullptr, results);
}

void Steps::encode(std::size_t row, std::span<const std::byte> source) {
  upload(source_.data(), source);
  const bool ids = description_.source_sizes.empty();
  std::vector<std::int64_t> sizes = ids ? std::vector{std::ssize(source) / kWord} : description_.source_sizes;
  sizes.insert(sizes.begin(), 1);
  inputs_.clear();
  add_input(source_.data(), ids ? DType::int32 : DType::float32, sizes);
  call(encode_, row, 1, unused_);
}

void Steps::prefill(std::size_t row, std::span<const std::int32_t> tokens, std::size_t start) {
  upload(tokens_.data(), std::as_bytes(tokens));
  const std::array<std::int64_t, 2> count{1, std::ssize(tokens)};
  const std::array<std::int64_t, 2> fields{1, kRowFields};
  inputs_.clear();
  add_input(tokens_.data(), DType::int32, count);
  inputs_.push_back({INGOT_INT, {.integer = static_cast<std::int64_t>(start + tokens.size())}});
  add_input(rows_.data() + row * sizeof(Row), DType::int64, fields);
  call(prefill_, row, 1, unused_);
}

std::byte* Steps::slot(std::size_t step) const {
  return arrivals_.get() + static_cast<std::int64_t>(step % kAhead) * description_.max_batch * kWord;
}

void Steps::decode() {
  const std::array rows{batch_, kRowFields};
  const std::array seen{batch_, description_.vocabulary};
  const std::array<std::int64_t, 1> reals{3};
  const std::array<std::int64_t, 1> integers{2};
  inputs_.clear();
  add_input(rows_.data(), DType::int64, rows);
  add_input(reals_.data(), DType::float32, reals);
  add_input(integers_.data(), DType::int64, integers);
  add_input(flags_.data(), DType::uint8, std::span(seen).last(1));
  add_input(seen_.data(), DType::uint8, seen);
  call(decode_, 0, batch_, decoded_);
  const std::span values = decoded_.values();
  if (!is_output(values, 0, DType::int32, {batch_}) ||
      !is_output(values, 1, DType::float32, {batch_, description_.vocabulary})) {
    fail(Fault::package, "the package is damaged: 'decode' does not give a token and logits for each row");
  }
  // By a kernel: to hand the stream to a copy engine and back would hold up the next step.
  const device::CopyRange tokens{slot(queued_), run::data_of(values[0].as.tensor), batch_ * kWord};
  device_.copy_many({&tokens, 1}, stream_.get());
  arrived_[queued_++ % kAhead]->mark_exactly(device_.inspect(stream_.get()));
}

std::span<const std::int32_t> Steps::receive() {
  arrived_[received_ % kAhead]->wait();
  return {reinterpret_cast<const std::int32_t*>(slot(received_++)), static_cast<std::size_t>(batch_)};
}

void Steps::read_logits(float* logits) {
  device_.copy({reinterpret_cast<std::byte*>(logits), run::data_of(decoded_.values()[1].as.tensor),
                batch_ * description_.vocabulary * kWord},
               stream_.get());
  device_.synchronize(stream_.get());
}

} // namespace ingot::lm
