// SPDX-License-Identifier: Apache-2.0
// This file declares queries about this process, and the scratch resources that tests need.
#pragma once

#include <sys/types.h>

#include <cstddef>
#include <cstdint>
#include <functional>
#include <string>
#include <utility>

namespace tensorlease::test {

inline constexpr std::size_t kib = std::size_t{1} << 10;
inline constexpr std::size_t mib = std::size_t{1} << 20;
inline constexpr std::size_t gib = std::size_t{1} << 30;

// GCC reports a sanitizer with a macro, and Clang with a feature.
#if defined(__has_feature)
#define TENSORLEASE_HAS_FEATURE(name) __has_feature(name)
#else
#define TENSORLEASE_HAS_FEATURE(name) 0
#endif
#if defined(__SANITIZE_ADDRESS__) || TENSORLEASE_HAS_FEATURE(address_sanitizer)
inline constexpr bool address_sanitized = true;
#else
inline constexpr bool address_sanitized = false;
#endif
#if defined(__SANITIZE_THREAD__) || TENSORLEASE_HAS_FEATURE(thread_sanitizer)
inline constexpr bool sanitized = true;
#else
inline constexpr bool sanitized = address_sanitized;
#endif

/// Returns the result of a system call, or throws `std::system_error` if it is negative.
int checked(int result, const char* call);

/// Owns a file descriptor.
class Descriptor {
 public:
  explicit Descriptor(int fd = -1) noexcept : fd_(fd) {}
  Descriptor(Descriptor&& other) noexcept : fd_(std::exchange(other.fd_, -1)) {}
  Descriptor& operator=(Descriptor&& other) noexcept {
    std::swap(fd_, other.fd_);
    return *this;
  }
  ~Descriptor();

  [[nodiscard]] int get() const noexcept { return fd_; }

 private:
  int fd_;
};

/// A new folder with a short path, removed with its contents.
class ScratchFolder {
 public:
  ScratchFolder();
  ScratchFolder(const ScratchFolder&) = delete;
  ScratchFolder& operator=(const ScratchFolder&) = delete;
  ~ScratchFolder();

  [[nodiscard]] const std::string& path() const noexcept { return path_; }

 private:
  std::string path_ = "/tmp/tensorlease-XXXXXX";
};

/// Returns a domain name that no other test has, even a test that runs at the same time.
std::string unique_name();

/// Sets an environment variable. Call this only in a child, before it starts a thread.
void set_environment(const std::string& name, const std::string& value);
/// Lowers one of this process's soft limits, such as `RLIMIT_FSIZE`. Call this only in a child.
void set_limit(int resource, std::uint64_t value);

/// Runs `work` in this thread and in another at once.
void in_two_threads(const std::function<void()>& work);

/// Returns the letter that `ps` shows for a process's state, or '-' if there is no such process.
char state_of(pid_t pid);

std::size_t descriptor_count();
std::size_t mapping_count();
std::size_t thread_count();
/// Counts the threads that are not asleep, including the caller.
std::size_t awake_thread_count();
std::size_t address_space_bytes();
/// Counts the entries of a folder, or returns zero if there is no such folder.
std::size_t entry_count(const std::string& folder);
/// Returns the used bytes of the file system at /dev/shm.
std::size_t dev_shm_used();

}  // namespace tensorlease::test
