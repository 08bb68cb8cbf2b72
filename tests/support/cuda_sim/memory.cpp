// SPDX-License-Identifier: Apache-2.0
// Simulates allocation, address ranges and pointer attributes.
#include "support/cuda_sim/memory.hpp"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>

#include "support/cuda_sim/streams.hpp"

namespace cuda_sim {
namespace {

using Kind = Range::Kind;

// Each of torch's expandable segments reserves more addresses than the device has memory.
// ThreadSanitizer leaves little room for mappings, and torch does not run under it.
#ifdef __SANITIZE_THREAD__
constexpr std::size_t arena_size = std::size_t{64} << 30;
#else
constexpr std::size_t arena_size = std::size_t{512} << 30;
#endif
CUdeviceptr arena = 0;
std::array<std::size_t, max_devices> used{};

std::size_t file_size(int fd) {
  struct stat status {};
  return ::fstat(fd, &status) == 0 ? status.st_size : 0;
}

int allocate_file(int device, std::size_t size) {
  expect(size <= capacity() && used.at(device) <= capacity() - size, CUDA_ERROR_OUT_OF_MEMORY);
  return File::create(page_size + size);
}

CUdeviceptr block_base(const Range& range) {
  return range.base - (range.data - range.block->data());
}

// Finds room beside an allocation of the same kind, in a block that the two would share.
std::optional<Range> room_beside_others(Kind kind, int device, std::size_t size) {
  for (const auto& [base, other] : ranges()) {
    if (other.kind != kind || other.device != device || other.size > block_size / 2) continue;
    const CUdeviceptr first = block_base(other);
    for (const CUdeviceptr at : {first, first + round_up(base - first + other.size, 512)}) {
      if (at + size > first + block_size || overlaps_a_range(at, size)) continue;
      return Range{kind, at, size, other.block->data() + (at - first), device, other.block};
    }
  }
  return std::nullopt;
}

CUdeviceptr allocate(Kind kind, int device, std::size_t size) {
  expect(size > 0);
  expect(size <= capacity(), CUDA_ERROR_OUT_OF_MEMORY);
  auto range = size <= block_size / 2 ? room_beside_others(kind, device, size) : std::nullopt;
  if (!range) {
    const auto block = std::make_shared<Block>(device, round_up(size, block_size));
    range = Range{kind, reserve(block->size()), size, block->data(), device, block};
  }
  range->readers = range->writers = bit(device);
  return add_range(*range).base;
}

void* allocate_on_host(Kind kind, std::size_t size) {
  expect(size > 0);
  void* const data =
      ::mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  expect(data != MAP_FAILED, CUDA_ERROR_OUT_OF_MEMORY);
  add_range({kind, reinterpret_cast<CUdeviceptr>(data), size, static_cast<std::uint8_t*>(data),
             current_device()});
  return data;
}

void deallocate(const Range& range) {
  const CUdeviceptr base = range.base;
  if (!range.block) {
    ::munmap(range.data, range.size);
  } else {
    withdraw_export(range);
    range.block->poison(base - block_base(range), range.size);
    if (range.block.use_count() == 1) reservations().erase(block_base(range));
  }
  ranges().erase(base);
}

const Range& allocation_at(CUdeviceptr base, std::initializer_list<Kind> kinds) {
  const Range& range = existing_range_at(base);
  expect(range.base == base && std::find(kinds.begin(), kinds.end(), range.kind) != kinds.end());
  return range;
}

void free_now(CUdeviceptr base, std::initializer_list<Kind> kinds, const char* call) {
  if (base == 0) return;
  if (driver.switches.blocking_free != 0) drain_under_lock();
  const Range& range = allocation_at(base, kinds);
  require_unused(range, call);
  deallocate(range);
}

// If `range` is null, this function writes the value that means "unknown".
void get_attribute(void* to, CUpointer_attribute which, const Range* range, CUdeviceptr address) {
  const auto put = [&](auto value) { out(static_cast<decltype(value)*>(to)) = value; };
  const Range unknown{Kind::host, 0, 0, nullptr, 0, nullptr, 0, 0, 0, 0};
  const Range& it = range != nullptr ? *range : unknown;
  const bool on_device = it.block || it.kind == Kind::managed;
  const auto* const whole = it.kind == Kind::vmm ? entry_at(reservations(), address) : nullptr;
  if (range == nullptr) address = 0;

  switch (which) {
    case CU_POINTER_ATTRIBUTE_CONTEXT:
      return put(range == nullptr || whole != nullptr || it.kind == Kind::pool
                     ? CUcontext{}
                     : context_of(it.device));
    case CU_POINTER_ATTRIBUTE_MEMORY_TYPE:
      return put(range == nullptr ? CUmemorytype{}
                 : on_device      ? CU_MEMORYTYPE_DEVICE
                                  : CU_MEMORYTYPE_HOST);
    case CU_POINTER_ATTRIBUTE_DEVICE_POINTER:
      return put(it.kind == Kind::registered ? it.link + (address - it.base) : address);
    case CU_POINTER_ATTRIBUTE_HOST_POINTER:
      return put(it.block ? nullptr : it.data + (address - it.base));
    case CU_POINTER_ATTRIBUTE_BUFFER_ID:
      if (whole == nullptr || driver.switches.chunk_buffer_ids != 0) return put(it.buffer_id);
      return put(whole->first);
    case CU_POINTER_ATTRIBUTE_IS_MANAGED:
      return put(int{it.kind == Kind::managed});
    case CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL:
      return put(range == nullptr ? CU_DEVICE_INVALID : ordinal_of(it.device));
    case CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE:
      return put(int{it.kind == Kind::legacy});
    case CU_POINTER_ATTRIBUTE_RANGE_START_ADDR:
      return put(whole != nullptr ? whole->first : it.base);
    case CU_POINTER_ATTRIBUTE_RANGE_SIZE:
      return put(whole != nullptr ? whole->second.size : it.size);
    case CU_POINTER_ATTRIBUTE_MAPPED:
      return put(int{range != nullptr});
    case CU_POINTER_ATTRIBUTE_ALLOWED_HANDLE_TYPES:
      return put(it.block ? it.block->header().handle_types : CU_MEM_HANDLE_TYPE_NONE);
    case CU_POINTER_ATTRIBUTE_MEMPOOL_HANDLE:
      return put(it.kind == Kind::pool ? context_of(it.device) : nullptr);
    default:
      diagnose("pointer attribute %d is not simulated", which);
  }
}

}  // namespace

int File::create(std::size_t size) {
  const int fd = ::memfd_create("cuda-sim", MFD_CLOEXEC);
  if (fd >= 0 && ::ftruncate(fd, static_cast<off_t>(size)) == 0) return fd;
  if (fd >= 0) ::close(fd);
  throw Refusal{CUDA_ERROR_OUT_OF_MEMORY};
}

File::File(int descriptor, std::size_t expected) : fd(descriptor), size(expected) {
  void* const mapped = file_size(fd) != size || size <= page_size
                           ? MAP_FAILED
                           : ::mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
  if (mapped == MAP_FAILED) {
    ::close(fd);
    throw Refusal{CUDA_ERROR_INVALID_VALUE};
  }
  start = static_cast<std::uint8_t*>(mapped);
}

File::~File() {
  ::munmap(start, size);
  ::close(fd);
}

Block::Block(int device, std::size_t size)
    : file(allocate_file(device, size), page_size + size), imported(false) {
  header().magic = Header::expected_magic;
  header().id = driver.incarnation + new_id();
  header().creator = driver.pid;
  header().device = device;
  used.at(device) += size;
}

Block::Block(int fd) : file(fd, file_size(fd)), imported(true) {
  expect(header().magic == Header::expected_magic);
}

Block::~Block() {
  if (!imported) used.at(header().device) -= size();
}

void Block::poison(std::size_t offset, std::size_t count) const {
  ::fallocate(file.fd, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE,
              static_cast<off_t>(page_size + offset), static_cast<off_t>(count));
}

std::map<CUdeviceptr, Range>& ranges() { return lasting<std::map<CUdeviceptr, Range>>(); }

std::map<CUdeviceptr, Reservation>& reservations() {
  return lasting<std::map<CUdeviceptr, Reservation>>();
}

Range* range_at(CUdeviceptr address) {
  auto* const entry = entry_at(ranges(), address);
  return entry == nullptr ? nullptr : &entry->second;
}

Range& existing_range_at(CUdeviceptr address) { return out(range_at(address)); }

Range& add_range(Range range) {
  return ranges().emplace(range.base, std::move(range)).first->second;
}

bool overlaps_a_range(CUdeviceptr base, std::size_t size) {
  const auto next = ranges().lower_bound(base);
  return range_at(base) != nullptr || (next != ranges().end() && next->first - base < size);
}

CUdeviceptr reserve(std::size_t size, std::size_t alignment, bool by_caller) {
  if (arena == 0) {
    void* const start =
        ::mmap(nullptr, arena_size, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    expect(start != MAP_FAILED, CUDA_ERROR_OUT_OF_MEMORY);
    arena = reinterpret_cast<CUdeviceptr>(start);
  }
  // The pid keeps processes apart even where the kernel does not randomise addresses.
  CUdeviceptr base = round_up(arena + driver.pid % 4096 * block_size, alignment);
  for (const auto& [taken, reservation] : reservations()) {
    if (taken >= base && taken - base >= size) break;
    base = std::max<CUdeviceptr>(base, round_up(taken + reservation.size, alignment));
  }
  expect(size <= arena_size && base + size <= arena + arena_size, CUDA_ERROR_OUT_OF_MEMORY);
  reservations()[base] = {size, by_caller};
  return base;
}

bool is_device_address(CUdeviceptr address) { return arena != 0 && address - arena < arena_size; }

void require_unused(const Range& range, const char* call) {
  if (is_in_use(range)) diagnose("%s of 0x%llx while queued work uses it", call, range.base);
}

std::size_t capacity() { return static_cast<std::size_t>(driver.switches.memory_mib) << 20; }

void free_all(int device) {
  for (auto next = ranges().begin(); next != ranges().end();) {
    const Range& range = next++->second;
    if (range.kind != Kind::legacy || range.device != device) continue;
    require_unused(range, "the context's reset");
    deallocate(range);
  }
}

std::int64_t count_memory(std::string_view kind) {
  const auto count = [](auto... kinds) -> std::int64_t {
    return std::count_if(ranges().begin(), ranges().end(),
                         [&](const auto& entry) { return ((entry.second.kind == kinds) || ...); });
  };
  if (kind == "allocations") return count(Kind::legacy, Kind::pool, Kind::managed, Kind::host);
  if (kind == "mappings") return count(Kind::vmm);
  if (kind == "registrations") return count(Kind::registered);
  if (kind == "reservations") {
    return std::count_if(reservations().begin(), reservations().end(),
                         [](const auto& entry) { return entry.second.by_caller; });
  }
  if (kind != "bytes") return -1;
  std::size_t bytes = 0;
  for (const std::size_t on_device : used) bytes += on_device;
  return static_cast<std::int64_t>(bytes);
}

}  // namespace cuda_sim

using namespace cuda_sim;

CUresult cuMemAlloc(CUdeviceptr* address, size_t size) {
  return api(Needs::context,
             [&] { out(address) = allocate(Kind::legacy, current_device(), size); });
}

CUresult cuMemAllocAsync(CUdeviceptr* address, size_t size, CUstream stream) {
  return api(Needs::no_fault,
             [&] { out(address) = allocate(Kind::pool, find_stream(stream)->device, size); });
}

CUresult cuMemAllocManaged(CUdeviceptr* address, size_t size, unsigned /*flags*/) {
  return api(Needs::context, [&] {
    out(address) = reinterpret_cast<CUdeviceptr>(allocate_on_host(Kind::managed, size));
  });
}

CUresult cuMemAllocHost(void** pointer, size_t size) {
  return api(Needs::context, [&] { out(pointer) = allocate_on_host(Kind::host, size); });
}

CUresult cuMemHostAlloc(void** pointer, size_t size, unsigned /*flags*/) {
  return api(Needs::context, [&] { out(pointer) = allocate_on_host(Kind::host, size); });
}

CUresult cuMemFree(CUdeviceptr address) {
  return api(Needs::context, [&] {
    free_now(address, {Kind::legacy, Kind::pool, Kind::managed}, "cuMemFree");
  });
}

CUresult cuMemFreeHost(void* pointer) {
  return api(Needs::context, [&] {
    free_now(reinterpret_cast<CUdeviceptr>(pointer), {Kind::host}, "cuMemFreeHost");
  });
}

CUresult cuMemFreeAsync(CUdeviceptr address, CUstream stream) {
  return api(Needs::no_fault, [&] {
    const Range* const range = &allocation_at(address, {Kind::pool});
    const auto step = [=] {
      if (range_at(address) != range) diagnose("0x%llx was freed twice", address);
      require_unused(*range, "cuMemFreeAsync");
      deallocate(*range);
      return true;
    };
    enqueue(*find_stream(stream), {step});
  });
}

CUresult cuMemGetInfo(size_t* available, size_t* total) {
  return api(Needs::context, [&] {
    out(total) = capacity();
    out(available) = capacity() - std::min(capacity(), used.at(current_device()));
  });
}

CUresult cuMemGetAddressRange(CUdeviceptr* base, size_t* size, CUdeviceptr address) {
  return api(Needs::context, [&] {
    const Range* const range = range_at(address);
    expect(range != nullptr, CUDA_ERROR_NOT_FOUND);
    if (base != nullptr) *base = range->base;
    if (size != nullptr) *size = range->size;
  });
}

CUresult cuPointerGetAttribute(void* to, CUpointer_attribute which, CUdeviceptr address) {
  return api(Needs::init, [&] { get_attribute(to, which, &existing_range_at(address), address); });
}

CUresult cuPointerGetAttributes(unsigned count, CUpointer_attribute* which, void** to,
                                CUdeviceptr address) {
  return api(Needs::init, [&] {
    expect(which != nullptr && to != nullptr);
    for (unsigned i = 0; i < count; ++i) get_attribute(to[i], which[i], range_at(address), address);
  });
}
