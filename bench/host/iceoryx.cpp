// SPDX-License-Identifier: Apache-2.0
// This file runs iceoryx's daemon, and implements `Link` with iceoryx.
#include "host/iceoryx.hpp"

#include <fcntl.h>
#include <iceoryx_hoofs/log/logmanager.hpp>
#include <iceoryx_posh/popo/untyped_publisher.hpp>
#include <iceoryx_posh/popo/untyped_subscriber.hpp>
#include <iceoryx_posh/runtime/posh_runtime.hpp>
#include <sys/file.h>
#include <sys/mman.h>
#include <unistd.h>

#include <chrono>
#include <csignal>
#include <exception>
#include <fstream>
#include <sstream>
#include <stdexcept>
#include <thread>

#include "support/descriptor.hpp"

namespace bench {
namespace {

using namespace std::chrono_literals;

constexpr auto start_limit = 20s;
constexpr auto notice_time = 2500ms;  // The daemon drops a client after 1.5 s of silence.
constexpr std::size_t pool_chunks = 4 * link_capacity;

class IceoryxLink final : public Link {
 public:
  IceoryxLink(End end, std::int64_t bytes)
      : publisher_(service(outgoing(end))),
        subscriber_(service(incoming(end)), {.queueCapacity = link_capacity}),
        bytes_(static_cast<std::uint32_t>(bytes)) {
    while (!publisher_.hasSubscribers() ||
           subscriber_.getSubscriptionState() != iox::SubscribeState::SUBSCRIBED) {
      std::this_thread::sleep_for(1ms);
    }
  }

  void send(std::int64_t stamp) override {
    auto chunk = publisher_.loan(bytes_);
    check(!chunk.has_error(), "iceoryx refused a loan");
    *static_cast<std::int64_t*>(chunk.value()) = stamp;
    publisher_.publish(chunk.value());
  }

  std::int64_t receive() override {
    for (;;) {
      auto chunk = subscriber_.take();
      if (chunk.has_error()) continue;
      const std::int64_t stamp = *static_cast<const std::int64_t*>(chunk.value());
      subscriber_.release(chunk.value());
      return stamp;
    }
  }

 private:
  static iox::capro::ServiceDescription service(const char* direction) {
    return {"tensorlease", "bench", {iox::cxx::TruncateToCapacity, direction}};
  }

  iox::popo::UntypedPublisher publisher_;
  iox::popo::UntypedSubscriber subscriber_;
  std::uint32_t bytes_;
};

/// Returns the path of iceoryx's socket for `name`.
std::string socket_path(const std::string& name) {
  return iox::platform::IOX_UDS_SOCKET_PATH_PREFIX + name;
}

std::string lock_path(const std::string& name) {
  return iox::platform::IOX_LOCK_FILE_PATH_PREFIX + name + ".lock";
}

void refuse_running_daemon() {
  const std::string path = lock_path(iox::roudi::ROUDI_LOCK_NAME);
  if (access(path.c_str(), F_OK) != 0) return;
  const Descriptor lock(open(path.c_str(), O_RDONLY | O_CLOEXEC), ("open " + path).c_str());
  if (flock(lock.get(), LOCK_SH | LOCK_NB) != 0) {
    throw std::runtime_error("an iox-roudi daemon is already running (it holds " + path +
                             "). This case needs to start its own: stop that one and run again");
  }
}

std::string path_of(const Descriptor& file) {
  return "/proc/self/fd/" + std::to_string(file.get());
}

std::string contents(const Descriptor& file) {
  std::ostringstream text;
  text << std::ifstream(path_of(file)).rdbuf();
  return text.str();
}

void exec_daemon(const Descriptor& config, const Descriptor& log) {
  // In its own process group, the daemon gets no Ctrl-C from the terminal, so it can be stopped
  // after the workers.
  setpgid(0, 0);
  sigset_t none;
  sigemptyset(&none);
  pthread_sigmask(SIG_SETMASK, &none, nullptr);
  dup2(log.get(), STDOUT_FILENO);
  dup2(log.get(), STDERR_FILENO);
  execlp("iox-roudi", "iox-roudi", "--config-file", path_of(config).c_str(), "--log-level", "off",
         nullptr);
  check_call(false, "run iox-roudi");
}

}  // namespace

Iceoryx::Iceoryx(std::int64_t bytes) : bytes_(bytes) {
  refuse_running_daemon();
  const Descriptor config(memfd_create("config", 0), "memfd_create");
  const Descriptor log(memfd_create("log", 0), "memfd_create");
  std::ofstream(path_of(config)) << "[general]\nversion = 1\n[[segment]]\n[[segment.mempool]]\n"
                                 << "size = " << bytes << "\ncount = " << pool_chunks << '\n';

  daemon_.emplace([&] { exec_daemon(config, log); }, SIGTERM);
  const auto deadline = std::chrono::steady_clock::now() + start_limit;
  while (contents(log).find("RouDi is ready for clients") == std::string::npos) {
    if (daemon_->status() || std::chrono::steady_clock::now() > deadline) {
      throw std::runtime_error("iox-roudi did not start. It said: " + contents(log));
    }
    await_event(10ms);
  }
}

Iceoryx::~Iceoryx() {
  // The daemon aborts, and leaves its shared memory behind, if it is stopped before it has noticed
  // that a client was killed.
  if (std::uncaught_exceptions() > 0) std::this_thread::sleep_for(notice_time);
  daemon_.reset();
  // A worker that was killed leaves its socket and its lock file behind.
  for (const End end : {End::near, End::far}) {
    unlink(socket_path(runtime_name(end)).c_str());
    unlink(lock_path(runtime_name(end)).c_str());
  }
}

std::unique_ptr<Link> Iceoryx::link(End end) const {
  iox::log::LogManager::GetLogManager().SetDefaultLogLevel(iox::log::LogLevel::kOff,
                                                           iox::log::LogLevelOutput::kHideLogLevel);
  iox::runtime::PoshRuntime::initRuntime({iox::cxx::TruncateToCapacity, runtime_name(end)});
  return std::make_unique<IceoryxLink>(end, bytes_);
}

}  // namespace bench
