// A stand-in for libnccl.so.2 among processes, whose work goes to the fake driver's streams. It tests our logic, and
// proves nothing about NCCL. It is as awkward as the rules allow: a communicator that does not block queues a group
// only after it has been polled twice, ranks that disagree on their next collective or on its operator get an error,
// and neither an abort nor a destroy returns while a graph holds one of the communicator's collectives.

#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <functional>
#include <map>
#include <memory>
#include <thread>
#include <utility>

#include "device/small_float.hpp"
#include "fake_nccl/control.hpp"
#include "fake_nccl/mail.hpp"
#include "library/nccl_api.hpp"

extern "C" {
int cuLaunchHostFunc(void* stream, void (*function)(void*), void* user);
int cuStreamGetCaptureInfo_v3(void* stream, int* status, std::uint64_t* id, void** graph, void*, void*, std::size_t*);
int cuUserObjectCreate(void** object, void* user, void (*end)(void*), unsigned count, unsigned flags);
int cuUserObjectRelease(void* object, unsigned count);
int cuGraphRetainUserObject(void* graph, void* object, unsigned count, unsigned flags);
}

#define FAKE_NCCL extern "C" __attribute__((visibility("default")))

namespace ingot::fake {
namespace {

namespace nccl = library::nccl;
using Work = std::function<void()>;

constexpr int kInvalidUsage = 5;
constexpr int kRemoteError = 6;

NcclControl control;

template <class Type> Type load(const void* from) {
  Type value{};
  std::memcpy(&value, from, sizeof(value));
  return value;
}

template <class Type> void store(void* to, Type value) { std::memcpy(to, &value, sizeof(value)); }

std::size_t width(int type) { return type == nccl::kBFloat16 ? 2 : type == nccl::kUint8 ? 1 : 4; }

double get(int type, const void* from) {
  return type == nccl::kBFloat16  ? decode(device::kBFloat16, load<std::uint16_t>(from))
         : type == nccl::kFloat32 ? double{load<float>(from)}
                                  : static_cast<double>(load<std::int32_t>(from));
}

void put(int type, void* to, double value) {
  if (type == nccl::kBFloat16) {
    store(to, static_cast<std::uint16_t>(encode(device::kBFloat16, value)));
  } else if (type == nccl::kFloat32) {
    store(to, static_cast<float>(value));
  } else {
    store(to, static_cast<std::int32_t>(value));
  }
}

struct Communicator : std::enable_shared_from_this<Communicator> {
  Communicator(const char* folder, int rank, int size) : mail(folder, rank, size), rank(rank), size(size) {}

  /// Every rank's data, or less after a failure.
  std::vector<std::string> share(const std::string& title, const std::string& data) {
    std::vector<std::string> all;
    for (int peer = 0; peer < size; ++peer) {
      mail.post(peer, title + data);
    }
    for (int peer = 0; peer < size; ++peer) {
      if (const auto message = mail.take(peer, aborted); message && message->starts_with(title)) {
        all.push_back(message->substr(title.size()));
      } else {
        error = kInvalidUsage;
      }
    }
    return all;
  }

  Mail mail;
  int rank;
  int size;
  bool blocking = true;
  int greeted = 0; ///< the ranks heard from
  int polls = 0;   ///< until `deferred` is run
  Work deferred;
  std::map<int, std::function<double()>> factors;
  std::atomic<bool> aborted = false;
  std::atomic<bool> running = false;
  std::atomic<int> captured = 0; ///< groups that live graphs hold
  std::atomic<int> error = nccl::kSuccess;
  std::shared_ptr<Communicator> self; ///< until it is destroyed; queued work keeps it longer
};

struct Group {
  bool open = false;
  Communicator* communicator = nullptr;
  void* stream = nullptr;
  std::vector<Work> first; ///< sends, which never wait
  std::vector<Work> second;
};
thread_local Group group;

int add(Communicator* communicator, void* stream, Work work, bool waits = true) {
  if (!group.open || communicator->deferred) {
    return kInvalidUsage;
  }
  group.communicator = communicator;
  group.stream = stream;
  (waits ? group.second : group.first).push_back(std::move(work));
  return nccl::kSuccess;
}

/// Reduces `count` elements of every rank, and gives `to` those from `first` on, `kept` in all.
int reduce(Communicator* c, const char* name, const void* from, void* to, std::size_t count, std::size_t first,
           std::size_t kept, int type, int op, void* stream) {
  const auto factor = c->factors.contains(op) ? c->factors.at(op) : nullptr;
  return add(c, stream, [=] {
    const std::size_t item = width(type);
    std::string own(static_cast<const char*>(from), count * item);
    for (std::size_t i = 0; i < count && factor; ++i) {
      put(type, &own[i * item], get(type, &own[i * item]) * factor());
    }
    const std::vector<std::string> all =
        c->share(concat(name, count, " of ", type, " by ", factor ? -1 : op, ":"), own);
    for (std::size_t i = 0; i < kept && !all.empty(); ++i) {
      double total = get(type, &all[0][(first + i) * item]);
      for (std::size_t peer = 1; peer < all.size(); ++peer) {
        const double next = get(type, &all[peer][(first + i) * item]);
        total = op == nccl::kMax       ? std::max(total, next)
                : op == nccl::kMin     ? std::min(total, next)
                : op == nccl::kProduct ? total * next
                                       : total + next;
      }
      put(type, static_cast<char*>(to) + (i * item), op == nccl::kAverage ? total / c->size : total);
    }
  });
}

/// Copies the data of rank `only`, or with none that of all ranks.
int gather(Communicator* c, const void* from, void* to, std::size_t bytes, std::optional<int> only, void* stream) {
  return add(c, stream, [=] {
    const auto all = c->share(concat("gather", bytes, ":"), std::string(static_cast<const char*>(from), bytes));
    for (std::size_t peer = 0; peer < all.size(); ++peer) {
      if (!only || std::cmp_equal(*only, peer)) {
        std::memcpy(static_cast<char*>(to) + (only ? 0 : peer * bytes), all[peer].data(), bytes);
      }
    }
  });
}

/// Runs the work on the stream: once, or in each replay of the graph that the stream is being captured into.
void queue_work(Communicator* communicator, void* stream, Work work) {
  int capturing = 0;
  void* graph = nullptr;
  cuStreamGetCaptureInfo_v3(stream, &capturing, nullptr, &graph, nullptr, nullptr, nullptr);
  if (capturing == 0) {
    cuLaunchHostFunc(
        stream, [](void* user) { (*std::unique_ptr<Work>(static_cast<Work*>(user)))(); }, new Work(std::move(work)));
    return;
  }
  ++communicator->captured;
  const std::shared_ptr<void> held(nullptr, [kept = communicator->shared_from_this()](void*) { --kept->captured; });
  auto* owned = new Work([work = std::move(work), held] { work(); });
  void* object = nullptr;
  cuUserObjectCreate(&object, owned, [](void* user) { delete static_cast<Work*>(user); }, 1, 1);
  cuGraphRetainUserObject(graph, object, 1, 0);
  cuUserObjectRelease(object, 1);
  cuLaunchHostFunc(stream, [](void* user) { (*static_cast<Work*>(user))(); }, owned);
}

int release(Communicator* communicator) {
  while (communicator->captured != 0) {
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
  --control.communicators;
  communicator->deferred = nullptr;
  const std::shared_ptr<Communicator> last = std::move(communicator->self);
  return nccl::kSuccess;
}

} // namespace

FAKE_NCCL NcclControl* ingot_fake_nccl() { return &control; }
FAKE_NCCL const char* ncclGetErrorString(int result) { return result == kRemoteError ? "remote error" : "misuse"; }
FAKE_NCCL const char* ncclGetLastError(void* /*communicator*/) { return ""; }
FAKE_NCCL int ncclGetVersion(int* version) { return *version = nccl::kOldestVersion, 0; }
FAKE_NCCL int ncclCommCount(const Communicator* c, int* size) { return *size = c->size, 0; }
FAKE_NCCL int ncclCommUserRank(const Communicator* c, int* rank) { return *rank = c->rank, 0; }
FAKE_NCCL int ncclCommCuDevice(const Communicator* /*c*/, int* device) { return *device = 0, 0; }
FAKE_NCCL int ncclCommFinalize(const Communicator* c) { return c->blocking ? 0 : nccl::kInProgress; }
FAKE_NCCL int ncclCommDestroy(Communicator* c) { return release(c); }

FAKE_NCCL int ncclCommAbort(Communicator* c) {
  ++control.aborts;
  c->aborted = true;
  return release(c);
}

FAKE_NCCL int ncclGetUniqueId(nccl::UniqueId* id) {
  (std::filesystem::temp_directory_path() / "nccl-XXXXXX").string().copy(id->bytes.data(), id->bytes.size() - 1);
  return mkdtemp(id->bytes.data()) != nullptr ? 0 : kInvalidUsage;
}

FAKE_NCCL int ncclCommGetAsyncError(Communicator* c, int* state) {
  while (c->greeted < c->size && c->mail.poll(c->greeted)) {
    ++c->greeted;
  }
  if (c->deferred && --c->polls == 0) {
    std::exchange(c->deferred, nullptr)();
  }
  const int outcome = control.peer_lost && c->running ? kRemoteError : c->error.load();
  *state = c->greeted < c->size || c->deferred ? nccl::kInProgress : outcome;
  return 0;
}

FAKE_NCCL int ncclCommInitRankConfig(void** handle, int size, nccl::UniqueId id, int rank, const nccl::Config* config) {
  const auto made = std::make_shared<Communicator>(id.bytes.data(), rank, size);
  ++control.communicators;
  *handle = (made->self = made).get();
  made->blocking = config->blocking != 0;
  for (int peer = 0; peer < size; ++peer) {
    made->mail.post(peer, "hello");
  }
  for (; made->blocking && made->greeted < size; ++made->greeted) {
    made->mail.take(made->greeted, made->aborted);
  }
  return made->blocking ? 0 : nccl::kInProgress;
}

FAKE_NCCL int ncclRedOpCreatePreMulSum(int* op, const void* scalar, int type, int residence, Communicator* c) {
  *op = 100 + control.operators++;
  if (residence == nccl::kScalarOnHost) {
    c->factors[*op] = [value = get(type, scalar)] { return value; };
  } else {
    c->factors[*op] = [=] { return get(type, scalar); };
  }
  return 0;
}

FAKE_NCCL int ncclRedOpDestroy(int op, Communicator* c) {
  --control.operators;
  return !c->deferred && c->factors.erase(op) == 1 ? 0 : kInvalidUsage;
}

FAKE_NCCL int ncclGroupStart() { return std::exchange(group.open, true) ? kInvalidUsage : 0; }

FAKE_NCCL int ncclGroupEnd() {
  const Group ended = std::exchange(group, {});
  if (ended.communicator == nullptr) {
    return 0;
  }
  const Work queue = [ended] {
    queue_work(ended.communicator, ended.stream, [ended, kept = ended.communicator->shared_from_this()] {
      kept->running = true;
      for (const std::vector<Work>* list : {&ended.first, &ended.second}) {
        std::ranges::for_each(*list, [](const Work& one) { one(); });
      }
      kept->running = false;
      ++control.groups;
    });
  };
  if (ended.communicator->blocking) {
    return queue(), 0;
  }
  ended.communicator->polls = 2;
  ended.communicator->deferred = queue;
  return nccl::kInProgress;
}

FAKE_NCCL int ncclAllReduce(const void* from, void* to, std::size_t n, int type, int op, Communicator* c,
                            void* stream) {
  return reduce(c, "all", from, to, n, 0, n, type, op, stream);
}

FAKE_NCCL int ncclReduce(const void* from, void* to, std::size_t n, int type, int op, int root, Communicator* c,
                         void* stream) {
  return reduce(c, "one", from, to, n, 0, c->rank == root ? n : 0, type, op, stream);
}

FAKE_NCCL int ncclReduceScatter(const void* from, void* to, std::size_t n, int type, int op, Communicator* c,
                                void* stream) {
  return reduce(c, "scatter", from, to, n * static_cast<std::size_t>(c->size), n * static_cast<std::size_t>(c->rank), n,
                type, op, stream);
}

FAKE_NCCL int ncclAllGather(const void* from, void* to, std::size_t n, int type, Communicator* c, void* stream) {
  return gather(c, from, to, n * width(type), std::nullopt, stream);
}

FAKE_NCCL int ncclBroadcast(const void* from, void* to, std::size_t n, int type, int root, Communicator* c,
                            void* stream) {
  return gather(c, from, to, n * width(type), root, stream);
}

FAKE_NCCL int ncclSend(const char* from, std::size_t n, int type, int peer, Communicator* c, void* stream) {
  return add(c, stream, [=] { c->mail.post(peer, std::string(from, n * width(type))); }, false);
}

FAKE_NCCL int ncclRecv(char* to, std::size_t n, int type, int peer, Communicator* c, void* stream) {
  return add(c, stream, [=] {
    if (const auto message = c->mail.take(peer, c->aborted); message && message->size() == n * width(type)) {
      message->copy(to, message->size());
    } else {
      c->error = kInvalidUsage;
    }
  });
}

} // namespace ingot::fake
