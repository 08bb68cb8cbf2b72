// SPDX-License-Identifier: Apache-2.0
// Simulates registered host memory.
//
// A real device would keep using pages that are punched out, truncated or mapped over. To detect
// that mistake, a shared mapping gets a witness: a second mapping, which is populated once and
// never touched. The kernel removes a punched page from the witness, and nothing maps the
// replacement.
#include <fcntl.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstdio>
#include <cstring>

#include "support/cuda_sim/memory.hpp"
#include "support/cuda_sim/streams.hpp"
#include "support/newer_linux.hpp"

namespace cuda_sim {
namespace {

using Kind = Range::Kind;

// Holds what /proc/self/maps says about some addresses.
struct Mapping {
  bool readable = true;  // This and `writable` are true if they hold for all the addresses.
  bool writable = true;
  bool shared = false;  // This and the later fields describe the first address.
  unsigned long inode = 0;
  unsigned long long offset = 0;

  bool operator==(const Mapping&) const = default;
};

struct Registration {
  Mapping mapping;
  std::uintptr_t witness = 0;
  std::size_t pages = 0;
};

std::map<CUdeviceptr, Registration>& registrations() {
  return lasting<std::map<CUdeviceptr, Registration>>();
}

Mapping describe(CUdeviceptr base, std::size_t size) {
  const std::unique_ptr<FILE, int (*)(FILE*)> maps(std::fopen("/proc/self/maps", "re"),
                                                   std::fclose);
  expect(maps != nullptr, CUDA_ERROR_OPERATING_SYSTEM);
  Mapping mapping;
  CUdeviceptr at = base;
  CUdeviceptr from = 0;
  CUdeviceptr to = 0;
  std::array<char, 5> mode{};
  unsigned long long offset = 0;
  unsigned long inode = 0;
  while (at - base < size && std::fscanf(maps.get(), "%llx-%llx %4s %llx %*s %lu%*[^\n]", &from,
                                         &to, mode.data(), &offset, &inode) == 5) {
    if (at < from || at >= to) continue;
    if (at == base && mode[3] == 's') mapping = {true, true, true, inode, offset + (base - from)};
    mapping.readable = mapping.readable && mode[0] == 'r';
    mapping.writable = mapping.writable && mode[1] == 'w';
    at = to;
  }
  mapping.readable = mapping.readable && at - base >= size;
  return mapping;
}

// This makes raw system calls, or the sanitizers would count them as the program's accesses.
void add_witness(Registration& registration, CUdeviceptr base, std::size_t size) {
  const std::size_t bytes = round_up(base % page_size + size, page_size);
  const long witness = ::syscall(SYS_mremap, base - base % page_size, 0L, bytes, MREMAP_MAYMOVE);
  // qemu-user refuses to duplicate a mapping, so a registration has no witness there.
  if (witness == -1 && errno == EFAULT) return;
  expect(witness != -1, CUDA_ERROR_OUT_OF_MEMORY);
  ::syscall(SYS_madvise, witness, bytes, MADV_DONTFORK);
  if (::syscall(SYS_madvise, witness, bytes, MADV_POPULATE_READ) != 0) {
    ::syscall(SYS_munmap, witness, bytes);
    throw Refusal{CUDA_ERROR_INVALID_VALUE};
  }
  registration.witness = witness;
  registration.pages = bytes / page_size;
}

bool has_all_pages(const Registration& registration) {
  if (registration.pages == 0) return true;
  std::vector<std::uint64_t> entries(registration.pages);
  const int pagemap = ::open("/proc/self/pagemap", O_RDONLY | O_CLOEXEC);
  const auto got = ::pread(pagemap, entries.data(), entries.size() * 8,
                           static_cast<off_t>(registration.witness / page_size * 8));
  ::close(pagemap);
  // The top two bits say that a page is present, or that it is swapped out or migrating.
  return got < 0 || std::all_of(entries.begin(), entries.end(),
                                [](std::uint64_t entry) { return entry >> 62 != 0; });
}

}  // namespace

void require_same_pages(const Range& range) {
  if (driver.switches.replaced_pages != 0) return;
  const CUdeviceptr base = range.kind == Kind::alias ? range.link : range.base;
  const Registration& registration = registrations().at(base);
  if (describe(base, range.size) != registration.mapping || !has_all_pages(registration)) {
    diagnose("pages at 0x%llx were unmapped or replaced while registered", base);
  }
}

}  // namespace cuda_sim

using namespace cuda_sim;

CUresult cuMemHostRegister(void* pointer, size_t size, unsigned flags) {
  return api(Needs::context, [&] {
    const auto base = reinterpret_cast<CUdeviceptr>(pointer);
    wait_for_host_functions();
    expect(pointer != nullptr && size > 0 && flags < 16 && !is_device_address(base));
    expect(!overlaps_a_range(base, size), CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED);
    const bool read_only = (flags & CU_MEMHOSTREGISTER_READ_ONLY) != 0;
    expect(!read_only || driver.switches.read_only_register != 0, CUDA_ERROR_NOT_SUPPORTED);

    Registration registration{describe(base, size)};
    expect(registration.mapping.readable && (registration.mapping.writable || read_only));
    if (registration.mapping.shared) {
      expect(driver.switches.register_shared != 0);
      add_witness(registration, base, size);
    }
    registrations()[base] = registration;

    const int device = current_device();
    const unsigned readers = (flags & CU_MEMHOSTREGISTER_PORTABLE) != 0 ? ~0U : bit(device);
    const unsigned writers = read_only ? 0 : readers;
    auto* const data = static_cast<std::uint8_t*>(pointer);
    const CUdeviceptr alias = reserve(size + page_size, page_size) + base % page_size;
    add_range({Kind::registered, base, size, data, device, nullptr, readers, writers, alias});
    add_range({Kind::alias, alias, size, data, device, nullptr, readers, writers, base});
  });
}

CUresult cuMemHostUnregister(void* pointer) {
  return api(Needs::context, [&] {
    const auto base = reinterpret_cast<CUdeviceptr>(pointer);
    expect(registrations().contains(base), CUDA_ERROR_HOST_MEMORY_NOT_REGISTERED);
    if (driver.switches.blocking_free != 0) drain_under_lock();
    const Range& range = existing_range_at(base);
    const CUdeviceptr alias = range.link;
    require_unused(range, "cuMemHostUnregister");
    require_unused(existing_range_at(alias), "cuMemHostUnregister");
    require_same_pages(range);

    const Registration& registration = registrations()[base];
    if (registration.pages > 0)
      ::syscall(SYS_munmap, registration.witness, registration.pages * page_size);
    registrations().erase(base);
    ranges().erase(base);
    ranges().erase(alias);
    reservations().erase(alias - alias % page_size);
  });
}

CUresult cuMemHostGetDevicePointer(CUdeviceptr* address, void* pointer, unsigned flags) {
  return api(Needs::context, [&] {
    const auto at = reinterpret_cast<CUdeviceptr>(pointer);
    const Range& range = existing_range_at(at);
    expect(flags == 0 && (range.kind == Kind::host || range.kind == Kind::registered));
    out(address) = range.kind == Kind::host ? at : range.link + (at - range.base);
  });
}
