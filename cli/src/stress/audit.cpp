// SPDX-License-Identifier: Apache-2.0
// Finds leaked bytes in the heap, and reads the resources of a process from /proc.
#include "stress/audit.hpp"

#include <fcntl.h>
#include <unistd.h>

#include <filesystem>
#include <fstream>

#include "tensorlease/ipc/collect_stats.hpp"

namespace tensorlease::cli {

namespace {

// Adds up the lines of a file in /proc that say `<label> 123 kB`.
std::uint64_t sum_bytes(const std::string& path, std::string_view label) {
  std::uint64_t bytes = 0;
  std::ifstream file(path);
  for (std::string word; file >> word;) {
    if (std::uint64_t kib = 0; word == label && file >> kib) bytes += kib << 10;
  }
  return bytes;
}

}  // namespace

std::uint64_t DomainAuditor::live_members() const {
  std::uint64_t count = 0;
  for (std::uint32_t id = 0; id < region().header->members_used.load(); ++id) {
    if (!member_with_id(region(), id)) continue;
    flock lock{.l_type = F_WRLCK, .l_whence = SEEK_SET, .l_start = id, .l_len = 1, .l_pid = 0};
    if (fcntl(region().fd(), F_OFD_GETLK, &lock) == 0 && lock.l_type != F_UNLCK) ++count;
  }
  return count;
}

std::uint64_t DomainAuditor::leaked_bytes() const {
  // A trim gives back the pages of chunks that are recorded as empty, which would hide that such a
  // chunk had pages. So they are counted first.
  for (const std::byte* at = region().heap; (at = region().find_data(at)) != nullptr;) {
    const std::size_t index = (at - region().heap) / detail::chunk_size;
    const std::byte* start = region().heap + index * detail::chunk_size;
    at = start + detail::chunk_size;
    if (region().chunks[index].state.load() != detail::Chunk::empty) continue;
    // The sweep may have punched the chunk just now.
    const std::byte* again = region().find_data(start);
    if (again != nullptr && again < at) unrecorded_bytes_ += detail::chunk_size;
  }
  member_.trim();
  const std::uint64_t largest = measure_free_space(member_.context()).largest;
  // Ask the kernel which pages exist, since the registry could be wrong.
  std::uint64_t backed = 0;
  auto at = static_cast<off_t>(region().offset_of(region().heap));
  for (off_t data = 0; (data = lseek(region().fd(), at, SEEK_DATA)) >= 0; backed += at - data) {
    at = lseek(region().fd(), data, SEEK_HOLE);
  }
  backed = region().can_punch() ? backed + unrecorded_bytes_ : 0;
  return std::max({collect_stats(region()).held.bytes, region().capacity() - largest, backed});
}

void Resources::add_process(pid_t pid) {
  const std::string folder = cat("/proc/", pid, "/");
  ++processes;
  std::error_code gone;
  for (std::filesystem::directory_iterator fd(folder + "fd", gone); fd != end(fd);
       fd.increment(gone)) {
    ++descriptors;
  }
  std::ifstream maps(folder + "maps");
  for (std::string line; std::getline(maps, line);) ++mappings;
  // gVisor has only the slower of these two sources.
  const std::uint64_t quick = sum_bytes(folder + "status", "RssAnon:");
  resident_bytes += quick != 0 ? quick : sum_bytes(folder + "smaps", "Anonymous:");
}

Figures Resources::figures() const {
  return {{"processes", processes},
          {"descriptors", descriptors},
          {"mappings", mappings},
          {"resident_bytes", resident_bytes},
          {"registry_bytes", registry_bytes},
          {"committed_bytes", committed_bytes}};
}

std::vector<std::string> find_growth(const Resources& early, const Resources& end) {
  std::vector<std::string> growth;
  const auto check = [&](const char* name, std::uint64_t Resources::*field, std::uint64_t slack) {
    if (end.*field <= early.*field + slack) return;
    growth.push_back(cat(name, " grew from ", early.*field, " to ", end.*field));
  };
  // The slack is for a connection from `top`, for malloc's arenas, and for the registry's tables,
  // which keep their high-water marks.
  check("descriptors", &Resources::descriptors, 2);
  check("mappings", &Resources::mappings, 2 * early.processes);
  check("resident_bytes", &Resources::resident_bytes, early.processes << 19);
  check("registry_bytes", &Resources::registry_bytes, early.registry_bytes / 2);
  return growth;
}

}  // namespace tensorlease::cli
