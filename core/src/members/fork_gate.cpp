// SPDX-License-Identifier: Apache-2.0
// The fork gate, the fork handlers and `Fd`.
#include "tensorlease/core/fork_gate.hpp"

#include <fcntl.h>
#include <pthread.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <mutex>
#include <vector>

#include "tensorlease/core/wait.hpp"

namespace tensorlease::detail {

namespace {

// These variables are never destroyed, since static destructors may still drop handles.
constinit std::mutex gate_mutex;
constinit thread_local int gate_depth = 0;
constinit Fd* first_fd = nullptr;
constinit std::vector<ForkObserver*>* observers = nullptr;

void lock_gate() noexcept {
  if (gate_depth++ != 0) return;
  Uninterruptible::begin();
  gate_mutex.lock();
}

void unlock_gate() noexcept {
  if (--gate_depth != 0) return;
  gate_mutex.unlock();
  Uninterruptible::end();
}

void notify(void (ForkObserver::*event)() noexcept) noexcept {
  if (observers == nullptr) return;
  for (ForkObserver* observer : *observers) (observer->*event)();
}

// This runs at load time, since a handler that was registered on first use could miss a fork that
// is already under way.
[[gnu::constructor(101)]] void register_fork_handlers() {
  pthread_atfork(
      [] {
        lock_gate();
        notify(&ForkObserver::before_fork);
      },
      [] {
        const int fork_error = errno;
        notify(&ForkObserver::after_fork_in_parent);
        unlock_gate();
        errno = fork_error;
      },
      [] {
        notify(&ForkObserver::after_fork_in_child);
        Fd::close_in_child();
        unlock_gate();
      });
}

}  // namespace

ForkGate::ForkGate() { lock_gate(); }
ForkGate::~ForkGate() { unlock_gate(); }

void ForkObserver::observe_forks() {
  const ForkGate gate;
  if (observers == nullptr) observers = new std::vector<ForkObserver*>;
  observers->push_back(this);
}

void ForkObserver::ignore_forks() noexcept {
  const ForkGate gate;
  if (observers != nullptr) std::erase(*observers, this);
}

std::optional<Fd::FileId> Fd::identify(int fd) noexcept {
  struct stat file {};
  if (fd < 0 || fstat(fd, &file) != 0) return std::nullopt;
  return FileId(file.st_dev, file.st_ino);
}

Fd::Fd(int fd) noexcept {
  // Move away from the numbers 0 to 2. In a process that has closed its standard streams, a stray
  // print must not be written to this file.
  if (fd >= 0 && fd <= STDERR_FILENO) {
    const int standard = std::exchange(fd, fcntl(fd, F_DUPFD_CLOEXEC, STDERR_FILENO + 1));
    const int error = errno;
    ::close(standard);
    errno = error;
  }
  const std::optional<FileId> file = identify(fd);
  if (!file) return;
  // Any other `Fd` with this number was closed by the program. Its own check could miss that, since
  // it may have referred to the same file.
  for (Fd* other = first_fd; other != nullptr; other = other->next_) {
    if (other->fd_ != fd) continue;
    other->unlink();
    other->fd_ = -1;
  }
  fd_ = fd;
  file_ = *file;
  link();
}

Fd::~Fd() {
  if (fd_ < 0) return;
  const int error = errno;
  const ForkGate gate;
  unlink();
  if (get() >= 0) ::close(fd_);
  errno = error;
}

int Fd::get() const noexcept {
  const int fd = fd_;
  return identify(fd) == file_ ? fd : -1;
}

void Fd::restore(Fd same) noexcept {
  const ForkGate gate;
  if (get() >= 0 || same.file_ != file_) return;
  unlink();
  same.unlink();
  fd_ = same.fd_.exchange(-1);
  link();
}

void Fd::let_children_inherit() noexcept {
  const ForkGate gate;
  inherited_ = true;
}

void Fd::close_in_child() noexcept {
  for (Fd* fd = first_fd; fd != nullptr;) {
    Fd& current = *std::exchange(fd, fd->next_);
    if (current.inherited_) continue;
    current.unlink();
    if (current.get() >= 0) ::close(current.fd_);
    current.fd_ = -1;
  }
}

void Fd::swap(Fd& other) noexcept {
  const ForkGate gate;
  unlink();
  other.unlink();
  fd_ = other.fd_.exchange(fd_);
  std::swap(file_, other.file_);
  std::swap(inherited_, other.inherited_);
  link();
  other.link();
}

void Fd::link() noexcept {
  if (fd_ < 0) return;
  previous_ = nullptr;
  next_ = std::exchange(first_fd, this);
  if (next_ != nullptr) next_->previous_ = this;
}

void Fd::unlink() noexcept {
  if (fd_ < 0) return;
  (previous_ != nullptr ? previous_->next_ : first_fd) = next_;
  if (next_ != nullptr) next_->previous_ = previous_;
}

}  // namespace tensorlease::detail
