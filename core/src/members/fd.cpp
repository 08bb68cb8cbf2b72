// SPDX-License-Identifier: Apache-2.0
// The list of open descriptors, and the checks that each still refers to its file.
#include "tensorlease/core/fd.hpp"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>

namespace tensorlease::detail {

static constinit Fd* first_fd = nullptr;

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
