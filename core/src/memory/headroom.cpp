// SPDX-License-Identifier: Apache-2.0
// Reads the memory figures of the cgroups and the machine from /sys and /proc.
#include "memory/headroom.hpp"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <charconv>
#include <string_view>
#include <vector>

#include "tensorlease/core/layout.hpp"
#include "tensorlease/core/text.hpp"

namespace tensorlease::detail {

namespace {

constexpr std::uint64_t min_reserve = std::uint64_t{8} << 20;

std::optional<std::uint64_t> leading_number(std::string_view text) noexcept {
  text.remove_prefix(std::min(text.find_first_not_of(' '), text.size()));
  std::uint64_t number = 0;
  if (std::from_chars(text.data(), text.data() + text.size(), number).ec != std::errc{}) return {};
  return number;
}

// Returns the number on the line that starts with `key` and a space.
std::optional<std::uint64_t> number_after(std::string_view text, std::string_view key) noexcept {
  for (std::size_t at = text.find(key); at != std::string_view::npos; at = text.find(key, at + 1)) {
    const std::string_view rest = text.substr(at + key.size());
    if ((at == 0 || text[at - 1] == '\n') && rest.starts_with(' ')) return leading_number(rest);
  }
  return std::nullopt;
}

constexpr std::uint64_t saturating_subtract(std::uint64_t value, std::uint64_t taken) noexcept {
  return value - std::min(value, taken);
}

struct LimitedCgroup {
  std::string folder;
  bool unified;
  std::uint64_t limit;

  [[nodiscard]] std::uint64_t usage() const {
    return read_number(folder + (unified ? "/memory.current" : "/memory.usage_in_bytes"));
  }
  // Returns how much cache the kernel could drop. Shared memory is not on the lists of file pages.
  // Cgroup v1 does not say how much of the kernel's own memory is cache, so all of that memory
  // counts.
  [[nodiscard]] std::uint64_t reclaimable() const {
    const std::string stat = read_kernel_file(folder + "/memory.stat");
    const auto field = [&stat](const char* key) { return number_after(stat, key).value_or(0); };
    return unified ? field("active_file") + field("inactive_file") + field("slab_reclaimable")
                   : field("total_active_file") + field("total_inactive_file") +
                         read_number(folder + "/memory.kmem.usage_in_bytes");
  }
};

std::vector<LimitedCgroup> find_limited_cgroups(const std::string& root) {
  std::vector<LimitedCgroup> found;
  const std::string lines = read_kernel_file(root + "/proc/self/cgroup");
  for (std::string_view rest = lines; !rest.empty();) {
    const std::string_view line = rest.substr(0, rest.find('\n'));
    rest.remove_prefix(std::min(line.size() + 1, rest.size()));
    const bool unified = line.starts_with("0::");
    if (!unified && line.find(":memory:") == std::string_view::npos) continue;

    const std::string mount = root + (unified ? "/sys/fs/cgroup" : "/sys/fs/cgroup/memory");
    std::string_view group = line.substr(line.find(':', line.find(':') + 1) + 1);
    if (group.ends_with('/')) group.remove_suffix(1);
    while (true) {
      const std::string folder = mount + std::string(group);
      const std::optional<std::uint64_t> limit = leading_number(
          read_kernel_file(folder + (unified ? "/memory.max" : "/memory.limit_in_bytes")));
      // Cgroup v1 writes "no limit" as a huge number.
      if (limit && *limit < max_capacity) found.push_back({folder, unified, *limit});
      const std::size_t slash = group.rfind('/');
      if (slash == std::string_view::npos) break;
      group = group.substr(0, slash);
    }
  }
  return found;
}

// A small domain is not the reason why a job runs out of memory, so the reserve starts small and
// grows with the domain.
std::uint64_t reserve_for(const Growth& growth, std::uint64_t full_reserve) noexcept {
  const std::uint64_t size = growth.domain_bytes + growth.bytes;
  return std::min(full_reserve, min_reserve + size / (growth.capacity_is_explicit ? 128 : 2));
}

std::string describe_shortage(const std::string& what, std::uint64_t room, std::uint64_t reserve) {
  return cat(what, " has ", format_bytes(room), " left, and the domain leaves ",
             format_bytes(reserve), " to keep the OOM killer away");
}

struct CgroupRoom {
  std::uint64_t limit;
  std::uint64_t room;
};

// What the machine and this process's cgroups have, in bytes.
struct Memory {
  explicit Memory(const std::string& root) {
    const std::string machine = read_kernel_file(root + "/proc/meminfo");
    total = number_after(machine, "MemTotal:").value_or(0) * 1024;
    free_swap = number_after(machine, "SwapFree:").value_or(0) * 1024;
    if (const auto kib = number_after(machine, "MemAvailable:")) available = *kib * 1024;
    for (const LimitedCgroup& cgroup : find_limited_cgroups(root)) {
      const std::uint64_t used = saturating_subtract(cgroup.usage(), cgroup.reclaimable());
      cgroups.push_back({cgroup.limit, saturating_subtract(cgroup.limit, used)});
    }
  }

  std::uint64_t total = 0;
  std::uint64_t free_swap = 0;
  std::optional<std::uint64_t> available;
  std::vector<CgroupRoom> cgroups;
};

std::optional<std::string> shortage_in(const Memory& memory, const Growth& growth) {
  // With swap, a job may well outgrow its memory and live.
  if (growth.capacity_is_explicit && memory.free_swap != 0) return std::nullopt;

  for (const auto& [limit, room] : memory.cgroups) {
    const std::uint64_t reserve = reserve_for(growth, cgroup_reserve(limit));
    if (room >= growth.bytes + reserve) continue;
    return describe_shortage(cat("the cgroup's memory limit of ", format_bytes(limit)), room,
                             reserve);
  }

  // The kernel's estimate misses some caches, such as that of ZFS, so an explicit capacity
  // overrules the estimate.
  if (growth.capacity_is_explicit || !memory.available) return std::nullopt;
  const std::uint64_t room = *memory.available + memory.free_swap;
  const std::uint64_t reserve = reserve_for(growth, machine_reserve(memory.total));
  if (room >= growth.bytes + reserve) return std::nullopt;
  return describe_shortage("the machine's memory", room, reserve);
}

}  // namespace

// This does not take the fork gate, which could make an allocation wait. A child that inherits the
// descriptor does no harm.
std::string read_kernel_file(const std::string& path) {
  const int file = open(path.c_str(), O_RDONLY | O_CLOEXEC);
  if (file < 0) return {};
  std::array<char, 8192> bytes;  // NOLINT(cppcoreguidelines-pro-type-member-init): read fills it
  const ssize_t size = read(file, bytes.data(), bytes.size());
  close(file);
  return {bytes.data(), static_cast<std::size_t>(std::max<ssize_t>(size, 0))};
}

std::uint64_t read_number(const std::string& path) {
  return leading_number(read_kernel_file(path)).value_or(0);
}

std::optional<std::uint64_t> cgroup_memory_limit(const std::string& root) {
  const std::vector<LimitedCgroup> cgroups = find_limited_cgroups(root);
  if (cgroups.empty()) return std::nullopt;
  return std::ranges::min_element(cgroups, {}, &LimitedCgroup::limit)->limit;
}

std::uint64_t cgroup_reserve(std::uint64_t limit) noexcept {
  return std::min(limit / 8, (std::uint64_t{256} << 20) + limit / 32);
}

std::optional<std::string> find_memory_shortage(const Growth& growth, const std::string& root) {
  return shortage_in(Memory(root), growth);
}

std::uint64_t spare_part(std::uint64_t free, std::uint64_t whole, std::uint64_t size) noexcept {
  return std::max(saturating_subtract(free, whole / 4), saturating_subtract(free, 8 * size) / 9);
}

std::uint64_t find_spare_memory(std::uint64_t size, const std::string& root) {
  const Memory memory(root);
  std::uint64_t spare = spare_part(memory.available.value_or(max_capacity), memory.total, size);
  for (const auto& [limit, room] : memory.cgroups) {
    spare = std::min(spare, spare_part(room, limit, size));
  }
  return spare;
}

Pressure find_memory_pressure(const Growth& domain, const std::string& root) {
  const Memory memory(root);
  if (shortage_in(memory, domain)) return Pressure::severe;
  // Swap is no room here, since idle pages are not worth swapping for.
  const auto is_short = [](const CgroupRoom& cgroup) { return cgroup.room < cgroup.limit / 8; };
  return memory.available.value_or(memory.total) < memory.total / 8 ||
                 std::ranges::any_of(memory.cgroups, is_short)
             ? Pressure::mild
             : Pressure::none;
}

}  // namespace tensorlease::detail
