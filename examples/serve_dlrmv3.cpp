// Serves synthetic requests to the package that `python -m dlrmv3` exports. It needs no Python and no CUDA headers.
//
// Requests arrive at random, and each has a thread while it lasts. That thread looks up its rows, if the tables are on
// the host, and hands the request to Ingot's batcher, which copies one batch while another computes.
#include <ingot/ingot_batch.hpp>

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <chrono>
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
  --bound MS       count the requests that take longer (80)
  --batch N        the most requests in a batch (4)
  --streams N      batches in flight (3)
  --clients N      threads, and so the most requests under way (32)
  --history N      the most events of a user; the least is 9/10 of it (7000)
  --candidates N   candidates in a request (2048)
  --log FILE       write each request and its scores as a line of JSON
)";

struct Options {
  std::string package, device, tables, log;
  std::int64_t requests = 2000, rate = 200, bound = 80, batch = 4, streams = 3, clients = 32, history = 7000,
               candidates = 2048;
};

Options parse(std::span<char*> words) {
  Options o;
  const std::map<std::string, std::string*> texts{{"--device", &o.device}, {"--tables", &o.tables}, {"--log", &o.log}};
  const std::map<std::string, std::int64_t*> numbers{{"--requests", &o.requests}, {"--rate", &o.rate},
                                                     {"--bound", &o.bound},       {"--batch", &o.batch},
                                                     {"--streams", &o.streams},   {"--clients", &o.clients},
                                                     {"--history", &o.history},   {"--candidates", &o.candidates}};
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

// The model's inputs, in order.
enum Feature { kUser, kEvents, kItems, kCategories, kTimes, kActions, kOffers, kNewItems, kNewCategories, kNewTimes };
constexpr std::size_t kFeatures = kNewTimes + 1;
using Features = std::array<std::vector<std::int64_t>, kFeatures>;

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

// What the clients share.
struct Service {
  explicit Service(const Options& options)
      : model(options.package, loading(options)), width(shape("categories.weight")[1]),
        batcher(model, model.find_entry(options.tables.empty() ? "forward" : "from_rows"), batching(options)) {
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
  static ingot_batcher_options batching(const Options& options) {
    ingot_batcher_options batching{};
    batching.max_batch = options.batch;
    batching.max_tokens = UINT64_MAX;
    batching.streams = options.streams;
    batching.sole_thread = 1; // No thread here waits for the whole GPU.
    return batching;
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
  ingot::Batcher batcher;
  std::optional<Table> users, items;
};

// Makes one request at a time, and keeps its memory for the next.
class Client {
public:
  explicit Client(const Service& service) : service_(&service) {}

  // [tasks, candidates]
  std::span<const float> score(const Features& features) {
    std::array<std::array<std::int64_t, 2>, kFeatures> shapes{};
    std::array<ingot_value, kFeatures> values{};
    for (std::size_t f = 0; f < kFeatures; ++f) {
      const Table* table = service_->table(f);
      const auto append = [&](std::span<const std::byte> more) {
        bytes_[f].insert(bytes_[f].end(), more.begin(), more.end());
      };
      bytes_[f].clear();
      if (table != nullptr) {
        std::ranges::for_each(features[f], [&](std::int64_t id) { append(table->row(id)); });
      } else {
        append(std::as_bytes(std::span(features[f])));
      }
      shapes[f] = {std::ssize(features[f]), service_->width};
      values[f] = ingot::tensor_value(bytes_[f].data(), ingot::host, table != nullptr ? ingot::float16 : ingot::int64,
                                      std::span(shapes[f]).first(table != nullptr ? 2 : 1));
    }
    service_->batcher.call(values, reply_);
    return reply_.elements<float>(0);
  }

private:
  const Service* service_;
  std::array<std::vector<std::byte>, kFeatures> bytes_;
  ingot::Reply reply_;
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

  void send(const Features& features, std::span<const float> scores, Clock::time_point arrival) {
    const std::lock_guard lock(mutex_);
    latencies_.push_back(Milliseconds(Clock::now() - arrival).count());
    if (log_.is_open()) {
      log_ << '[';
      for (const auto& feature : features) {
        write(std::span(feature), ",");
      }
      write(scores, "]\n");
    }
  }

  void report(Milliseconds elapsed, double bound, std::uint64_t batches) {
    std::ranges::sort(latencies_);
    const std::size_t count = latencies_.size();
    std::cout << count << " requests in " << batches << " batches, " << 1000 * count / elapsed.count()
              << " a second\nlatency: p50 " << latencies_[count / 2] << " ms, p99 " << latencies_[count * 99 / 100]
              << " ms, " << latencies_.end() - std::ranges::upper_bound(latencies_, bound) << " over the bound\n";
  }

private:
  template <class Number> void write(std::span<const Number> numbers, const char* after) {
    log_ << '[';
    for (std::size_t i = 0; i < numbers.size(); ++i) {
      log_ << (i == 0 ? "" : ",") << numbers[i];
    }
    log_ << ']' << after;
  }

  std::mutex mutex_;
  std::ofstream log_;
  std::vector<double> latencies_;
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

// Makes a request at each of the times, from as many threads as there are clients.
void play(std::span<Client> clients, std::span<const Features> pool, std::span<const Clock::time_point> arrivals,
          Replies& replies) {
  std::atomic<std::size_t> next = 0;
  const auto work = [&](Client& client) {
    for (std::size_t i = 0; (i = next++) < arrivals.size();) {
      std::this_thread::sleep_until(arrivals[i]);
      replies.send(pool[i % pool.size()], client.score(pool[i % pool.size()]), arrivals[i]);
    }
  };
  std::vector<std::future<void>> running;
  for (Client& client : clients) {
    running.push_back(std::async(std::launch::async, work, std::ref(client)));
  }
  for (std::future<void>& thread : running) {
    thread.get();
  }
}

void serve(const Options& options) {
  const Service service(options);
  const std::vector<Features> pool = synthetic(service, options);
  std::vector<Client> clients;
  std::generate_n(std::back_inserter(clients), options.clients, [&] { return Client(service); });

  // A burst grows each stream's memory before the clock starts.
  Replies unheard("");
  play(clients, pool, std::vector(std::min(options.requests, 2 * options.batch * options.streams), Clock::now()),
       unheard);
  const std::uint64_t earlier = service.batcher.stats().calls;

  Replies replies(options.log);
  std::mt19937_64 random(1);
  std::exponential_distribution<double> gap(options.rate / 1000.0);
  const auto began = Clock::now();
  std::vector<Clock::time_point> arrivals(options.requests);
  std::ranges::generate(arrivals, [&, arrival = began]() mutable {
    return arrival += std::chrono::duration_cast<Clock::duration>(Milliseconds(gap(random)));
  });
  play(clients, pool, arrivals, replies);
  replies.report(Clock::now() - began, options.bound, service.batcher.stats().calls - earlier);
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
