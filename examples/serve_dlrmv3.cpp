// Serves synthetic requests to the package that `python -m dlrmv3` exports. It needs no Python and no CUDA headers.
//
// Requests arrive at random and wait in one queue. Each worker owns a stream: it takes a batch, gathers its inputs
// in pinned memory, queues their copy, the call and the copy of the scores, and waits once. So one worker copies while
// another's batch computes.
#include <ingot/ingot.hpp>

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <chrono>
#include <condition_variable>
#include <cstring>
#include <deque>
#include <filesystem>
#include <fstream>
#include <future>
#include <iostream>
#include <map>
#include <mutex>
#include <optional>
#include <random>
#include <thread>

namespace {

using Clock = std::chrono::steady_clock;
using Milliseconds = std::chrono::duration<double, std::milli>;

constexpr const char* kUsage = R"(usage: serve_dlrmv3 dlrmv3.ingot [--option value]...
  --device D       "cpu" or "cuda:N"; by default the best one present
  --tables FOLDER  look rows up on the host, in FOLDER/users.f16 and FOLDER/items.f16
  --requests N     how many to serve (2000)
  --rate N         arrivals a second (200)
  --bound MS       the latency to stay within (80)
  --batch N        the most requests in a batch (4)
  --streams N      workers, each with a stream (3)
  --history N      the most events of a user; the least is 9/10 of it (7000)
  --candidates N   candidates in a request (2048)
  --log FILE       write each batch's requests and scores as a line of JSON
)";

struct Options {
  std::string package, device, tables, log;
  std::int64_t requests = 2000, rate = 200, bound = 80, batch = 4, streams = 3, history = 7000, candidates = 2048;
};

Options parse(std::span<char*> words) {
  Options o;
  const std::map<std::string, std::string*> texts{{"--device", &o.device}, {"--tables", &o.tables}, {"--log", &o.log}};
  const std::map<std::string, std::int64_t*> numbers{
      {"--requests", &o.requests}, {"--rate", &o.rate},       {"--bound", &o.bound},          {"--batch", &o.batch},
      {"--streams", &o.streams},   {"--history", &o.history}, {"--candidates", &o.candidates}};
  if (words.size() % 2 == 0) {
    throw std::invalid_argument("expected a package, and a value for each option");
  }
  o.package = words[0];
  for (std::size_t i = 1; i < words.size(); i += 2) {
    const std::string name = words[i];
    char* end = nullptr;
    if (texts.contains(name)) {
      *texts.at(name) = words[i + 1];
    } else if (!numbers.contains(name)) {
      throw std::invalid_argument("unknown option " + name);
    } else if (*numbers.at(name) = std::strtoll(words[i + 1], &end, 10); *numbers.at(name) < 1 || *end != '\0') {
      throw std::invalid_argument(name + " expects a positive integer, but got " + words[i + 1]);
    }
  }
  return o;
}

// The model's inputs, in order. A batch is its requests' features end to end.
enum Feature { kUser, kEvents, kItems, kCategories, kTimes, kActions, kOffers, kNewItems, kNewCategories, kNewTimes };
constexpr std::size_t kFeatures = kNewTimes + 1;
using Features = std::array<std::vector<std::int64_t>, kFeatures>;

struct Request {
  const Features* features;
  Clock::time_point arrival;
  std::vector<float> scores; // [tasks, candidates]
  [[nodiscard]] double rows() const { return 1.0 + (*features)[kEvents][0] + (*features)[kOffers][0]; }
};

// An embedding table of fp16 rows in a mapped file, which may be larger than any GPU's memory.
class Table {
public:
  Table(const std::filesystem::path& path, std::int64_t width)
      : bytes_(std::filesystem::file_size(path)), row_bytes_(2 * width) {
    if (bytes_ == 0 || bytes_ % row_bytes_ != 0) {
      throw std::runtime_error(path.string() + ": expected rows of " + std::to_string(row_bytes_) + " bytes");
    }
    const int file = open(path.c_str(), O_RDONLY);
    data_ = mmap(nullptr, bytes_, PROT_READ, MAP_SHARED, file, 0);
    close(file);
    if (data_ == MAP_FAILED) {
      throw std::runtime_error("cannot map " + path.string());
    }
  }
  Table(const Table&) = delete;
  Table& operator=(const Table&) = delete;
  ~Table() { munmap(data_, bytes_); }

  [[nodiscard]] std::int64_t rows() const { return bytes_ / row_bytes_; }
  [[nodiscard]] std::span<const std::byte> row(std::int64_t id) const {
    return {static_cast<const std::byte*>(data_) + std::clamp<std::int64_t>(id, 0, rows() - 1) * row_bytes_,
            row_bytes_};
  }

private:
  std::size_t bytes_, row_bytes_;
  void* data_;
};

// What the workers share.
struct Service {
  explicit Service(const Options& options)
      : model(options.package, loading(options)), width(shape("categories.weight")[1]),
        entry(model.find_entry(options.tables.empty() ? "forward" : "from_rows")) {
    if (!options.tables.empty()) {
      users.emplace(options.tables + "/users.f16", width);
      items.emplace(options.tables + "/items.f16", width);
    }
  }

  static ingot_load_options loading(const Options& options) {
    ingot_load_options loading{};
    loading.device = options.device.empty() ? nullptr : options.device.c_str();
    return loading;
  }
  [[nodiscard]] const std::int64_t* shape(const std::string& name) const {
    for (std::size_t index = 0; index < model.info().weight_count; ++index) {
      if (std::string_view(model.weight(index).name).ends_with(name)) {
        return model.weight(index).shape;
      }
    }
    throw std::runtime_error("the package has no weight named " + name);
  }
  // Null for a feature that goes to the model as it is.
  [[nodiscard]] const Table* table(std::size_t feature) const {
    if (items && (feature == kItems || feature == kNewItems)) {
      return &*items;
    }
    return users && feature == kUser ? &*users : nullptr;
  }

  ingot::Model model;
  std::int64_t width;
  std::size_t entry;
  std::optional<Table> users, items;
};

class Worker {
public:
  explicit Worker(const Service& service)
      : service_(&service), device_(service.model.device()), stream_(device_), inputs_(device_, 256),
        staged_(device_, 256), scores_(device_, 256) {}

  void score(std::span<Request> batch) {
    std::array<std::size_t, kFeatures> starts{};
    std::array<std::array<std::int64_t, 2>, kFeatures> shapes{};
    used_ = 0;
    for (std::size_t f = 0; f < kFeatures; ++f) {
      // The model would have to copy an input that is not at a multiple of 16 bytes.
      starts[f] = used_ = (used_ + 15) / 16 * 16;
      shapes[f] = {gather(batch, f), service_->width};
    }
    if (inputs_.size() < staged_.size()) {
      inputs_ = ingot::Memory(device_, staged_.size());
    }
    ingot::check(ingot_memory_copy_async(device_, inputs_.data(), staged_.data(), used_, stream_.get()));

    std::array<ingot_value, kFeatures> values{};
    for (std::size_t f = 0; f < kFeatures; ++f) {
      const bool rows = service_->table(f) != nullptr;
      values[f] = ingot::tensor_value(static_cast<std::byte*>(inputs_.data()) + starts[f], device_,
                                      rows ? ingot::float16 : ingot::int64, std::span(shapes[f]).first(rows ? 2 : 1));
    }
    ingot_call_options options{};
    options.stream = stream_.get();
    options.sole_thread = 1; // The workers wait for their own streams, never for the whole GPU.
    service_->model.call(service_->entry, values, results_, options);

    const std::size_t bytes = ingot::byte_size(results_.tensor(0));
    if (scores_.size() < bytes) {
      scores_ = ingot::PinnedMemory(device_, 2 * bytes);
    }
    ingot::check(ingot_memory_copy(device_, scores_.data(), results_.tensor(0).data, bytes, stream_.get()));
    const std::span scores(static_cast<const float*>(scores_.data()), bytes / sizeof(float));
    for (auto next = scores.begin(); next != scores.end();) {
      for (Request& request : batch) {
        const std::int64_t count = (*request.features)[kOffers][0];
        request.scores.insert(request.scores.end(), next, next + count);
        next += count;
      }
    }
  }

private:
  void append(std::span<const std::byte> bytes) {
    if (staged_.size() < used_ + bytes.size()) {
      ingot::PinnedMemory larger(device_, (used_ + bytes.size() + 15) / 16 * 32);
      std::memcpy(larger.data(), staged_.data(), used_);
      staged_ = std::move(larger);
    }
    std::ranges::copy(bytes, static_cast<std::byte*>(staged_.data()) + used_);
    used_ += bytes.size();
  }

  // Appends one feature of the batch, or the rows that it names, and returns its length.
  std::int64_t gather(std::span<const Request> batch, std::size_t feature) {
    std::int64_t length = 0;
    for (const Request& request : batch) {
      const std::span values((*request.features)[feature]);
      length += std::ssize(values);
      if (const Table* table = service_->table(feature)) {
        std::ranges::for_each(values, [&](std::int64_t id) { append(table->row(id)); });
      } else {
        append(std::as_bytes(values));
      }
    }
    return length;
  }

  const Service* service_;
  ingot_device device_;
  ingot::Stream stream_;
  ingot::Memory inputs_;
  ingot::Results results_;
  ingot::PinnedMemory staged_, scores_;
  std::size_t used_ = 0; // of `staged_`
};

// Forms batches as large as the oldest request's deadline allows, going by how long recent batches took.
class Batcher {
public:
  explicit Batcher(const Options& options) : bound_(options.bound), most_(options.batch) {}

  void add(Request request) {
    const std::lock_guard lock(mutex_);
    waiting_.push_back(std::move(request));
    changed_.notify_all();
  }
  void close() {
    const std::lock_guard lock(mutex_);
    closed_ = true;
    changed_.notify_all();
  }

  // Empty once the queue is closed and drained.
  std::vector<Request> take() {
    std::unique_lock lock(mutex_);
    // Waiting for company may cost a request a fortieth of its time.
    while (!closed_ && waiting_.size() < most_ && (waiting_.empty() || age() < bound_ / 40)) {
      if (waiting_.empty()) {
        changed_.wait(lock);
      } else {
        changed_.wait_for(lock, bound_ / 40 - age());
      }
    }
    std::vector<Request> batch;
    Milliseconds left = waiting_.empty() ? bound_ : bound_ - age();
    // When the oldest will be late in any case, full batches clear the backlog soonest.
    const bool late = !waiting_.empty() && per_row_ * waiting_.front().rows() > left;
    while (!waiting_.empty() && batch.size() < most_ && (late || per_row_ * waiting_.front().rows() <= left)) {
      left -= per_row_ * waiting_.front().rows();
      batch.push_back(std::move(waiting_.front()));
      waiting_.pop_front();
    }
    return batch;
  }

  void took(std::span<const Request> batch, Milliseconds time) {
    double rows = 0;
    for (const Request& request : batch) {
      rows += request.rows();
    }
    const std::lock_guard lock(mutex_);
    per_row_ += (time / rows - per_row_) / 8;
  }

private:
  [[nodiscard]] Milliseconds age() const { return Clock::now() - waiting_.front().arrival; }

  Milliseconds bound_, per_row_{};
  std::size_t most_;
  std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<Request> waiting_;
  bool closed_ = false;
};

// Stands in for the replies: it keeps each request's latency, and logs the scores if asked.
class Replies {
public:
  explicit Replies(const std::string& path) {
    if (!path.empty()) {
      log_.exceptions(std::ios::failbit | std::ios::badbit);
      log_.open(path);
    }
  }

  void send(std::span<const Request> batch) {
    const std::lock_guard lock(mutex_);
    ++batches_;
    for (const Request& request : batch) {
      latencies_.push_back(Milliseconds(Clock::now() - request.arrival).count());
      if (log_.is_open()) {
        log_ << (&request == batch.data() ? "[[" : ",[");
        for (const auto& feature : *request.features) {
          write(feature, ",");
        }
        write(request.scores, &request == &batch.back() ? "]]\n" : "]");
      }
    }
  }

  void report(Milliseconds elapsed, double bound) {
    std::ranges::sort(latencies_);
    const std::size_t count = latencies_.size();
    std::cout << count << " requests in " << batches_ << " batches, " << 1000 * count / elapsed.count()
              << " a second\nlatency: p50 " << latencies_[count / 2] << " ms, p99 " << latencies_[count * 99 / 100]
              << " ms, " << latencies_.end() - std::ranges::upper_bound(latencies_, bound) << " over the bound\n";
  }

private:
  template <class Number> void write(const std::vector<Number>& numbers, const char* after) {
    log_ << '[';
    for (std::size_t i = 0; i < numbers.size(); ++i) {
      log_ << (i == 0 ? "" : ",") << numbers[i];
    }
    log_ << ']' << after;
  }

  std::mutex mutex_;
  std::ofstream log_;
  std::vector<double> latencies_;
  std::size_t batches_ = 0;
};

std::vector<Features> synthetic(const Service& service, const Options& options) {
  const std::int64_t users = service.users ? service.users->rows() : service.shape("users.weight")[0];
  const std::int64_t items = service.items ? service.items->rows() : service.shape("items.weight")[0];
  const std::int64_t categories = service.shape("categories.weight")[0];
  std::mt19937_64 random(0);
  const auto below = [&](std::int64_t end) { return std::uniform_int_distribution<std::int64_t>(0, end - 1)(random); };
  std::vector<Features> pool(64);
  for (Features& f : pool) {
    f[kUser] = {below(users)};
    f[kEvents] = {options.history - below(options.history / 10 + 1)};
    f[kOffers] = {options.candidates};
    std::int64_t time = 1'700'000'000;
    for (std::int64_t event = 0; event < f[kEvents][0]; ++event) {
      f[kItems].push_back(below(items));
      f[kCategories].push_back(f[kItems].back() * categories / items);
      f[kTimes].push_back(time += below(7200));
      f[kActions].push_back(below(32));
    }
    for (std::int64_t offer = 0; offer < options.candidates; ++offer) {
      f[kNewItems].push_back(below(items));
      f[kNewCategories].push_back(f[kNewItems].back() * categories / items);
      f[kNewTimes].push_back(time);
    }
  }
  return pool;
}

void serve(const Options& options) {
  const Service service(options);
  const std::vector<Features> pool = synthetic(service, options);
  Batcher batcher(options);
  Replies replies(options.log);

  // A full batch grows each stream's memory before the clock starts, and shows that the package accepts one.
  std::vector<Worker> workers;
  for (std::int64_t i = 0; i < options.streams; ++i) {
    std::vector batch(options.batch,
                      Request{&*std::ranges::max_element(pool, {}, [](auto& f) { return f[kEvents]; }), {}, {}});
    workers.emplace_back(service).score(batch);
  }
  const auto work = [&](Worker& worker) {
    for (std::vector<Request> batch; !(batch = batcher.take()).empty();) {
      const auto began = Clock::now();
      worker.score(batch);
      batcher.took(batch, Clock::now() - began);
      replies.send(batch);
    }
  };
  std::vector<std::future<void>> running;
  running.reserve(workers.size());
  const auto began = Clock::now();
  try {
    for (Worker& worker : workers) {
      running.push_back(std::async(std::launch::async, work, std::ref(worker)));
    }
    std::mt19937_64 random(1);
    std::exponential_distribution<double> gap(options.rate / 1000.0);
    auto arrival = began;
    for (std::int64_t i = 0; i < options.requests; ++i) {
      arrival += std::chrono::duration_cast<Clock::duration>(Milliseconds(gap(random)));
      std::this_thread::sleep_until(arrival);
      batcher.add({&pool[i % pool.size()], arrival, {}});
    }
  } catch (...) {
    batcher.close();
    throw;
  }
  batcher.close();
  for (std::future<void>& worker : running) {
    worker.get();
  }
  replies.report(Clock::now() - began, options.bound);
}

} // namespace

int main(int argc, char** argv) {
  try {
    serve(parse(std::span(argv, argc).subspan(1)));
  } catch (const std::invalid_argument& error) {
    std::cerr << "serve_dlrmv3: " << error.what() << '\n' << kUsage;
    return 2;
  } catch (const std::exception& error) {
    std::cerr << "serve_dlrmv3: " << error.what() << '\n';
    return 1;
  }
}
