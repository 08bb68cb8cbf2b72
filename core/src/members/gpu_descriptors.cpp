// SPDX-License-Identifier: Apache-2.0
// Finds the descriptors of /dev/nvidia-uvm, and replaces them.
#include "members/gpu_descriptors.hpp"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <charconv>
#include <string_view>

namespace tensorlease::detail {

namespace {

// Trying every number below this size is several times as fast as listing /proc/self/fd.
int descriptor_table_size() noexcept {
  std::array<char, 512> start{};
  const int status = open("/proc/self/status", O_RDONLY | O_CLOEXEC);
  if (status < 0) return 0;
  const std::string_view text(start.data(),
                              std::max<ssize_t>(read(status, start.data(), start.size()), 0));
  close(status);
  constexpr std::string_view label = "\nFDSize:\t";
  int size = 0;
  if (const std::size_t at = text.find(label); at != std::string_view::npos) {
    std::from_chars(text.begin() + at + label.size(), text.end(), size);
  }
  return size;
}

// Containers mount the device in various places, and its node may have been replaced since.
bool is_uvm_descriptor(int fd) noexcept {
  struct stat file {};
  if (fstat(fd, &file) != 0 || !(S_ISCHR(file.st_mode) || S_ISFIFO(file.st_mode))) return false;
  constexpr std::string_view folder = "/proc/self/fd/";
  std::array<char, 32> link{};
  std::to_chars(link.data() + folder.copy(link.data(), folder.size()), &link.back(), fd);
  std::array<char, 256> target{};
  if (readlink(link.data(), target.data(), target.size() - 1) < 0) return false;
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
  for (int fd = descriptor_table_size(); fd-- > 0;) {
    if (is_uvm_descriptor(fd)) replace_with_null(fd);
  }
}

}  // namespace tensorlease::detail
