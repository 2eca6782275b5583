#include <fcntl.h>
#include <malloc.h>
#include <sys/resource.h>

#include <csignal>
#include <iostream>

#include "cli/call.hpp"
#include "serve/listener.hpp"
#include "serve/log.hpp"
#include "serve/service.hpp"

namespace ingot::cli {
namespace {

sigset_t signal_set(std::initializer_list<int> numbers) {
  sigset_t set;
  sigemptyset(&set);
  for (const int number : numbers) {
    sigaddset(&set, number);
  }
  return set;
}

void prepare_process() {
  std::signal(SIGPIPE, SIG_IGN);
  rlimit files{};
  getrlimit(RLIMIT_NOFILE, &files);
  files.rlim_cur = files.rlim_max;
  setrlimit(RLIMIT_NOFILE, &files);
  // Left alone, glibc gives threads arenas of their own, each of which keeps up to 64 MiB that has been freed.
  mallopt(M_ARENA_MAX, 4);
  mallopt(M_MMAP_THRESHOLD, 4 << 20);
  mallopt(M_TRIM_THRESHOLD, 16 << 20);
}

/// Returns when the server should stop.
void await_signals(serve::Service& service, const sigset_t& signals) {
  const timespec period{0, 250'000'000};
  for (int number = 0; number != SIGTERM && number != SIGINT; number = sigtimedwait(&signals, nullptr, &period)) {
    if (service.lost()) {
      // Long enough for a health check to see it.
      std::this_thread::sleep_for(std::chrono::seconds(1));
      return;
    }
    if (number == SIGHUP) {
      service.reload();
      malloc_trim(0);
    }
    service.tidy();
  }
}

} // namespace

void serve(const Options& options) {
  if (options.packages.size() > 1 && !options.weights.empty()) {
    fail(Fault::argument, "--weights is for one package, got ", options.packages.size());
  }
  // Before any thread starts, so that all leave these to this one.
  const sigset_t signals = signal_set({SIGHUP, SIGINT, SIGTERM});
  pthread_sigmask(SIG_BLOCK, &signals, nullptr);
  prepare_process();

  const auto load = [&](const std::string& path) {
    Options own = options;
    own.package = path;
    Model model = load_model(own);
    if (model.info().host_function_count != 0 && options.libtorch.empty()) {
      fail(Fault::argument, path, " calls the host op ", *model.info().host_functions, ", so it needs --libtorch");
    }
    return model;
  };
  batch::Policy policy = options.policy;
  policy.sole_thread = options.libtorch.empty();
  serve::Repository repository(options.packages, load, policy, options.server.max_sequences != 0);
  serve::Service service(options.server, repository);
  {
    const serve::Listener listener(service.site());
    for (const auto& version : repository.versions()) {
      for (const serve::Endpoint& endpoint : version->endpoints) {
        serve::log(concat("serving '", endpoint.name, "' on ", version->model->environment().device.info().name,
                          endpoint.batcher.combines() ? ", in batches" : ", each request by itself"));
      }
    }
    std::cout << "listening on http://" << listener.address() << '\n' << std::flush;
    // A kernel that prints, as one on the CPU does before it fails a check, must not wait for a reader.
    dup2(Descriptor(open("/dev/null", O_WRONLY)).get(), STDOUT_FILENO);

    await_signals(service, signals);
    service.drain();
    serve::log("stopping once the requests that have begun are answered");
    const sigset_t impatient = signal_set({SIGINT, SIGTERM});
    pthread_sigmask(SIG_UNBLOCK, &impatient, nullptr);
  }
  if (service.lost()) {
    fail(Fault::device, "the GPU's context is lost, so the server has stopped");
  }
}

} // namespace ingot::cli
