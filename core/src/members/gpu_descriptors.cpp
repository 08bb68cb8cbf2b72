// SPDX-License-Identifier: Apache-2.0
// Finds the descriptors of /dev/nvidia-uvm in /proc/self/fd, and replaces them.
#include "members/gpu_descriptors.hpp"

#include <dirent.h>
#include <fcntl.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <array>
#include <charconv>
#include <string_view>

namespace tensorlease::detail {

namespace {

// Containers mount the device in various places, and its node may have been replaced since.
bool is_uvm_descriptor(int listing, const char* name, int fd) noexcept {
  struct stat file {};
  if (fstat(fd, &file) != 0 || !(S_ISCHR(file.st_mode) || S_ISFIFO(file.st_mode))) return false;
  std::array<char, 256> target{};
  if (readlinkat(listing, name, target.data(), target.size() - 1) < 0) return false;
  const std::string_view path = target.data();
  return path.ends_with("/nvidia-uvm") || path.ends_with("/nvidia-uvm (deleted)");
}

// The number stays taken, since the driver's library may still close it.
void replace_with_null(int fd) noexcept {
  const int null = open("/dev/null", O_RDWR | O_CLOEXEC);
  if (null < 0 || dup3(null, fd, O_CLOEXEC) < 0) close(fd);
  if (null >= 0) close(null);
}

}  // namespace

void drop_gpu_descriptors_in_child() noexcept {
  const int listing = open("/proc/self/fd", O_RDONLY | O_DIRECTORY | O_CLOEXEC);
  if (listing < 0) return;
  alignas(dirent64) std::array<char, 2048> entries{};
  for (long size = 0;
       (size = syscall(SYS_getdents64, listing, entries.data(), entries.size())) > 0;) {
    for (long at = 0; at < size;) {
      const auto* entry = reinterpret_cast<const dirent64*>(&entries[at]);
      at += entry->d_reclen;
      const std::string_view name = entry->d_name;
      int fd = -1;
      std::from_chars(name.begin(), name.end(), fd);
      if (is_uvm_descriptor(listing, entry->d_name, fd)) replace_with_null(fd);
    }
  }
  close(listing);
}

}  // namespace tensorlease::detail
