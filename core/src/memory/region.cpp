// SPDX-License-Identifier: Apache-2.0
// Creating and mapping a domain's file, and the system calls that commit and punch its pages.
#include "tensorlease/core/region.hpp"

#include <fcntl.h>
#include <linux/magic.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/statfs.h>
#include <sys/statvfs.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>

#include "guard/guarded_holds.hpp"
#include "memory/mapping.hpp"
#include "tensorlease/core/guard.hpp"
#include "tensorlease/core/text.hpp"

namespace tensorlease::detail {

namespace {

// Older C libraries lack `MADV_POPULATE_READ` and `MADV_COLLAPSE`.
constexpr int madv_populate_read = 22;
constexpr int madv_collapse = 25;

// A sandbox may give any of these errors for a call that it lacks.
bool is_unsupported(int error) noexcept {
  return error == EOPNOTSUPP || error == ENOSYS || error == EINVAL || error == EPERM ||
         error == EACCES;
}

// Returns whether `st_blocks` leaves out holes. Under gVisor it covers a file's whole size.
bool are_holes_free() {
  static constinit std::atomic<bool> are_counted{false};
  if (are_counted.load()) return false;
  const Fd file = Fd::from([] { return memfd_create("tensorlease-probe", MFD_CLOEXEC); });
  struct stat probe {};
  if (!file || ftruncate(file.get(), table_step) != 0 || fstat(file.get(), &probe) != 0)
    return false;
  are_counted.store(probe.st_blocks != 0);
  return probe.st_blocks == 0;
}

int allocate_pages(int fd, int mode, std::uint64_t offset, std::uint64_t size) noexcept {
  while (fallocate(fd, mode, static_cast<off_t>(offset), static_cast<off_t>(size)) != 0) {
    if (errno != EINTR) return errno;
  }
  return 0;
}

void commit_pages(int fd, Backing backing, std::uint64_t offset, std::uint64_t size) {
  const int error = allocate_pages(fd, 0, offset, size);
  if (error == ENOSPC || error == ENOMEM || error == EDQUOT) {
    throw OutOfPages(backing == Backing::shm && error != ENOMEM ? "/dev/shm is full"
                                                                : "the machine is out of memory");
  }
  if (error != 0) throw_system_error(cat("cannot commit ", format_bytes(size)), error);
}

// On overlayfs, for example, a mapping does not keep a lock, and every member would seem dead.
bool is_on_tmpfs(const Fd& file) noexcept {
  struct statfs system {};
  return fstatfs(file.get(), &system) == 0 && system.f_type == TMPFS_MAGIC;
}

// Returns one of the file system's counts of blocks in bytes, or nothing if it has no limit.
std::optional<std::uint64_t> measure_backing(const Region& region,
                                             fsblkcnt_t statvfs::*blocks) noexcept {
  struct statvfs system {};
  if (region.backing() == Backing::memfd || fstatvfs(region.fd(), &system) != 0 ||
      system.f_blocks == 0) {
    return std::nullopt;
  }
  return system.*blocks * system.f_frsize;
}

Header::Identity read_identity(int fd) {
  Header::Identity identity{};
  if (pread(fd, &identity, sizeof identity, 0) != sizeof identity ||
      identity.magic != layout_magic) {
    throw DomainError("the file that its member sent is not a domain's");
  }
  if (identity.version != layout_version) {
    throw DomainError(cat("it has layout version ", identity.version,
                          ", but this process has layout version ", layout_version));
  }
  struct stat file {};
  if (identity.capacity > max_capacity || fstat(fd, &file) != 0 ||
      static_cast<std::uint64_t>(file.st_size) != Geometry(identity.capacity).file_size) {
    throw DomainError("the size of its file does not match its header");
  }
  return identity;
}

}  // namespace

std::uint64_t page_size() noexcept { return static_cast<std::uint64_t>(getpagesize()); }

Geometry::Geometry(std::uint64_t heap_capacity) noexcept
    : capacity(heap_capacity),
      slot_count(static_cast<std::uint32_t>(std::min<std::uint64_t>(capacity / 128, max_slots))),
      // A free extent may lie on either side of every taken extent.
      extent_count(2 * slot_count + 2),
      object_count(std::min(slot_count / 64, max_objects)) {
  std::uint64_t end = sizeof(Header);
  const auto place = [&end](std::uint64_t bytes, std::uint64_t alignment) {
    const std::uint64_t start = round_up(end, alignment);
    end = start + bytes;
    return start;
  };
  members = place(sizeof(MemberRecord) * max_members, cache_line);
  chunks = place(sizeof(Chunk) * (capacity / chunk_size), cache_line);
  objects = place(sizeof(ObjectRecord) * object_count, table_step);
  slots = place(sizeof(Slot) * slot_count, table_step);
  storages = place(sizeof(StorageRecord) * slot_count, table_step);
  overflow = place(sizeof(Slot) * slot_count, table_step);
  extents = place(sizeof(Extent) * extent_count, table_step);
  heap = place(capacity, chunk_size);
  file_size = end;
}

Fd Region::create_file(const DomainPlan& plan) {
  Backing backing = plan.backing;
  Fd file;
  if (backing == Backing::shm) {
    file = Fd::from([] { return open(shm_folder, O_TMPFILE | O_RDWR | O_CLOEXEC, 0600); });
    if (!file && plan.backing_is_forced) {
      throw_system_error("cannot create a file in /dev/shm (the backing memfd needs none)", errno);
    }
    if (file && !is_on_tmpfs(file)) {
      if (plan.backing_is_forced) {
        throw DomainError("/dev/shm is not a tmpfs; mount one there, or use the backing memfd");
      }
      file = Fd();
    }
  }
  if (!file) {
    backing = Backing::memfd;
    file = Fd::from([] { return memfd_create("tensorlease", MFD_CLOEXEC); });
    if (!file || fchmod(file.get(), 0600) != 0) throw_system_error("cannot create a memfd", errno);
  }

  const Geometry geometry(plan.capacity);
  if (ftruncate(file.get(), static_cast<off_t>(geometry.file_size)) != 0) {
    throw_system_error(cat("cannot size its file to ", format_bytes(geometry.file_size)), errno);
  }
  commit_pages(file.get(), backing, 0, geometry.objects);

  Header::Identity identity{
      layout_magic, layout_version, static_cast<std::uint32_t>(backing), plan.capacity, {}};
  identity.capacity_is_explicit = plan.capacity_is_explicit ? 1 : 0;
  random_bytes(identity.id.size()).copy(identity.id.data(), identity.id.size());
  if (pwrite(file.get(), &identity, sizeof identity, 0) != sizeof identity) {
    throw_system_error("cannot write its header", errno);
  }
  return file;
}

Region::Region(Fd file) : file_(std::move(file)) {
  // No fork may come between making the mapping and keeping it from children.
  const ForkGate gate;
  const Geometry geometry(read_identity(fd()).capacity);
  file_size_ = geometry.file_size;
  header = static_cast<Header*>(map_sparse_file(fd(), file_size_, Access::read_write));
  map_for_guard();
  set_inherited(false);
  file_.let_children_inherit();

  auto* committed = header->committed_table_bytes.data();
  const auto table = [&]<typename Record>(Table<Record>& view, std::uint64_t offset,
                                          TableState& state, std::uint32_t limit) {
    view = {reinterpret_cast<Record*>(base() + offset), &state, committed++, limit};
  };
  members = {reinterpret_cast<MemberRecord*>(base() + geometry.members), max_members};
  chunks = {reinterpret_cast<Chunk*>(base() + geometry.chunks), geometry.capacity / chunk_size};
  table(objects, geometry.objects, header->objects, geometry.object_count);
  table(slots, geometry.slots, header->slots, geometry.slot_count);
  table(storages, geometry.storages, header->slots, geometry.slot_count);
  table(overflow, geometry.overflow, header->overflow, geometry.slot_count);
  table(extents, geometry.extents, header->extents, geometry.extent_count);
  heap = base() + geometry.heap;
}

void Region::map_for_guard() {
  try {
    if (!is_guard_requested()) return;
    read_only_base = static_cast<std::byte*>(map_sparse_file(fd(), file_size_, Access::read_only));
    add_guarded_mapping(read_only_base, file_size_);
    install_guard_handler();
  } catch (...) {
    unmap();
    throw;
  }
}

void Region::unmap() noexcept {
  munmap(base(), file_size_);
  if (!is_guarded()) return;
  remove_guarded_mapping(read_only_base);
  munmap(read_only_base, file_size_);
}

Region::~Region() { unmap(); }

void Region::set_inherited(bool inherited) const noexcept {
  const int advice = inherited ? MADV_DOFORK : MADV_DONTFORK;
  madvise(base(), file_size_, advice);
  if (is_guarded()) madvise(read_only_base, file_size_, advice);
}

void Region::make_heap_inaccessible() const noexcept {
  // Splitting the mapping fails if the process has reached its limit of mappings.
  if (mprotect(heap, capacity(), PROT_NONE) != 0) mprotect(base(), file_size_, PROT_NONE);
  if (!is_guarded()) return;
  // A fault there no longer shows a write.
  remove_guarded_mapping(read_only_base);
  mprotect(read_only_base, file_size_, PROT_NONE);
}

std::uint64_t Region::committed_bytes() const {
  struct stat file {};
  if (fstat(fd(), &file) != 0) throw_system_error("cannot measure the domain's file", errno);
  const std::uint64_t bytes = static_cast<std::uint64_t>(file.st_blocks) * 512;
  return bytes < file_size_ || are_holes_free() ? bytes : recorded_bytes();
}

std::uint64_t Region::recorded_bytes() const noexcept {
  const auto has_pages = [](const Chunk& chunk) { return chunk.state.load() != Chunk::empty; };
  return registry_bytes() + chunk_size * std::ranges::count_if(chunks, has_pages);
}

std::uint64_t Region::registry_bytes() const noexcept {
  std::uint64_t bytes = offset_of(objects.records);
  for (const auto& table : header->committed_table_bytes) bytes += table.load();
  return bytes;
}

std::optional<std::uint64_t> Region::room_in_backing() const noexcept {
  return measure_backing(*this, &statvfs::f_bavail);
}

std::optional<std::uint64_t> Region::size_of_backing() const noexcept {
  return measure_backing(*this, &statvfs::f_blocks);
}

void Region::commit(std::byte* start, std::uint64_t size) const {
  // An interrupted fallocate takes back every page in its range that nobody has touched yet, even
  // pages from another process's call. So the pages are safe only once they have been touched.
  do {
    commit_pages(fd(), backing(), offset_of(start), size);
    critical_window();
  } while (!populate(start, size));
}

// Shared memory gets no huge page from a fault unless the administrator has turned that on. But
// from Linux 6.1, a range that has a page can be collapsed into a huge page. The kernel keeps the
// range's contents, even while other members write to it.
void Region::ask_for_huge_page(std::byte* start) noexcept {
  if (madvise(start, page_size(), madv_populate_read) != 0) return;
  madvise(start, chunk_size, madv_collapse);
}

bool Region::populate(std::byte* start, std::uint64_t size) noexcept {
  if (madvise(start, size, madv_populate_read) == 0) return true;
  if (errno == EFAULT) return false;
  // Either Linux is older than 5.14, or there is no memory for page tables just now.
  for (std::uint64_t at = 0; at < size; at += page_size()) {
    static_cast<void>(*static_cast<volatile std::byte*>(start + at));
  }
  return true;
}

bool Region::punch(std::byte* start, std::uint64_t size) const {
  int error =
      allocate_pages(fd(), FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, offset_of(start), size);
  if (is_unsupported(error)) error = madvise(start, size, MADV_REMOVE) == 0 ? 0 : errno;
  if (error == 0) return true;
  if (!is_unsupported(error)) {
    throw_system_error(cat("cannot give back ", format_bytes(size)), error);
  }
  can_punch_.store(false);
  return false;
}

std::byte* Region::find_data(const std::byte* start) const noexcept {
  const off_t data = lseek(fd(), static_cast<off_t>(offset_of(start)), SEEK_DATA);
  return data < 0 ? nullptr : base() + data;
}

void Region::grow(void* records, std::atomic<std::uint64_t>& committed, std::uint64_t bytes) const {
  const std::uint64_t target = round_up(bytes, table_step);
  for (std::uint64_t done = committed.load(); done < target;) {
    commit(static_cast<std::byte*>(records) + done, target - done);
    if (committed.compare_exchange_strong(done, target)) break;
  }
}

}  // namespace tensorlease::detail
