// SPDX-License-Identifier: Apache-2.0
// Simulates legacy IPC memory handles. Locks on a block's file record which processes use the
// block, because a lock ends with its process. For each buffer ID, the exporter locks one byte and
// every importer locks the next byte.
#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>

#include "support/cuda_sim/memory.hpp"
#include "support/cuda_sim/streams.hpp"

namespace cuda_sim {
namespace {

using Kind = Range::Kind;

struct IpcHandle {
  std::uint64_t incarnation;
  std::uint64_t block_id;
  std::uint64_t buffer_id;
  CUdeviceptr address;
  std::size_t size;
  std::size_t offset;
  pid_t pid;
  int fd;
};
static_assert(sizeof(IpcHandle) <= sizeof(CUipcMemHandle));

struct Import {
  IpcHandle handle;
  int device;
  CUdeviceptr block_base;
  int opens;

  [[nodiscard]] CUdeviceptr address() const { return block_base + handle.offset; }
};

std::vector<Import>& imports() { return lasting<std::vector<Import>>(); }

template <typename Predicate>
Import* find_import(Predicate matches) {
  const auto found = std::find_if(imports().begin(), imports().end(), matches);
  return found == imports().end() ? nullptr : &*found;
}

enum class Role { exporter, importer };

flock apply_lock(const Block& block, int command, short type, std::uint64_t buffer_id, Role role) {
  flock lock{type, SEEK_SET, static_cast<off_t>(buffer_id * 2 + static_cast<int>(role)), 1, 0};
  if (::fcntl(block.file.fd, command, &lock) != 0) diagnose("a block's file cannot be locked");
  return lock;
}

// Returns another process that has this role, or 0.
pid_t holder(const Block& block, std::uint64_t buffer_id, Role role) {
  const flock lock = apply_lock(block, F_GETLK, F_WRLCK, buffer_id, role);
  return lock.l_type != F_UNLCK && alive(lock.l_pid) ? lock.l_pid : 0;
}

// A process opens each file once, since closing any descriptor of it would drop all its locks.
std::shared_ptr<Block> open_block(const IpcHandle& handle) {
  if (const Import* known =
          find_import([&](const Import& it) { return it.handle.block_id == handle.block_id; })) {
    return existing_range_at(known->block_base).block;
  }
  const int fd = open_theirs(handle.pid, handle.fd);
  expect(fd >= 0, CUDA_ERROR_INVALID_HANDLE);
  try {
    auto block = std::make_shared<Block>(fd);
    expect(block->header().id == handle.block_id);
    return block;
  } catch (const Refusal&) {
    // The descriptor's number now names another block, whose locks have just been dropped.
    for (const Import& it : imports()) {
      apply_lock(*existing_range_at(it.block_base).block, F_SETLK, F_RDLCK, it.handle.buffer_id,
                 Role::importer);
    }
    throw Refusal{CUDA_ERROR_INVALID_HANDLE};
  }
}

CUdeviceptr open(const IpcHandle& handle, int device) {
  const auto is_from_exporter = [&](const Import& it) {
    return it.device == device && it.handle.incarnation == handle.incarnation;
  };
  if (Import* same = find_import([&](const Import& it) {
        return is_from_exporter(it) && it.handle.buffer_id == handle.buffer_id;
      })) {
    expect(driver.switches.second_open != 0, CUDA_ERROR_ALREADY_MAPPED);
    ++same->opens;
    return same->address();
  }
  const Import* const stale = find_import([&](const Import& it) {
    return is_from_exporter(it) && it.handle.address < handle.address + handle.size &&
           handle.address < it.handle.address + it.handle.size;
  });
  expect(stale == nullptr || driver.switches.stale_overlap == 0, CUDA_ERROR_ALREADY_MAPPED);

  const auto block = open_block(handle);
  expect(holder(*block, handle.buffer_id, Role::exporter) != 0, CUDA_ERROR_INVALID_HANDLE);
  expect(block->header().device == device || driver.switches.peer_access != 0,
         CUDA_ERROR_PEER_ACCESS_UNSUPPORTED);

  const Import* const neighbour = find_import([&](const Import& it) {
    return it.device == device && it.handle.block_id == handle.block_id;
  });
  const CUdeviceptr base = neighbour != nullptr ? neighbour->block_base : reserve(block->size());
  if (neighbour == nullptr) {
    add_range({Kind::imported, base, block->size(), block->data(), device, block, bit(device),
               bit(device)});
  }
  apply_lock(*block, F_SETLK, F_RDLCK, handle.buffer_id, Role::importer);
  imports().push_back({handle, device, base, 1});
  return imports().back().address();
}

void close(Import& import) {
  const Range& range = existing_range_at(import.block_base);
  if (--import.opens > 0) return;
  const Import closed = import;
  std::erase_if(imports(), [](const Import& it) { return it.opens == 0; });

  if (find_import([&](const Import& it) {
        return it.handle.block_id == closed.handle.block_id &&
               it.handle.buffer_id == closed.handle.buffer_id;
      }) == nullptr) {
    apply_lock(*range.block, F_SETLK, F_UNLCK, closed.handle.buffer_id, Role::importer);
  }
  if (find_import([&](const Import& it) { return it.block_base == closed.block_base; })) return;
  require_unused(range, "cuIpcCloseMemHandle");
  ranges().erase(closed.block_base);
  reservations().erase(closed.block_base);
}

}  // namespace

void withdraw_export(const Range& range) {
  apply_lock(*range.block, F_SETLK, F_UNLCK, range.buffer_id, Role::exporter);
  const pid_t importer = holder(*range.block, range.buffer_id, Role::importer);
  if (importer != 0 && driver.switches.free_imported == 0) {
    diagnose("0x%llx was freed while process %d has it open", range.base, importer);
  }
}

std::int64_t count_imports(std::string_view kind) {
  return kind == "imports" ? std::ssize(imports()) : -1;
}

}  // namespace cuda_sim

using namespace cuda_sim;

CUresult cuIpcGetMemHandle(CUipcMemHandle* bytes, CUdeviceptr address) {
  return api(Needs::context, [&] {
    const Range& range = existing_range_at(address);
    out(bytes) = {};
    if (driver.switches.export_any != 0 &&
        (range.kind == Kind::imported || range.kind >= Kind::host))
      return;
    expect(range.kind == Kind::legacy);
    const Block& block = *range.block;
    apply_lock(block, F_SETLK, F_RDLCK, range.buffer_id, Role::exporter);
    const IpcHandle handle{driver.incarnation, block.header().id,
                           range.buffer_id,    range.base,
                           range.size,         static_cast<std::size_t>(range.data - block.data()),
                           driver.pid,         block.file.fd};
    std::memcpy(bytes, &handle, sizeof handle);
  });
}

CUresult cuIpcOpenMemHandle(CUdeviceptr* address, CUipcMemHandle bytes, unsigned flags) {
  return api(Needs::context, [&] {
    IpcHandle handle{};
    std::memcpy(&handle, &bytes, sizeof handle);
    expect(address != nullptr && flags == CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS && handle.pid > 0);
    expect(handle.incarnation != driver.incarnation, CUDA_ERROR_INVALID_CONTEXT);
    expect(alive(handle.pid), static_cast<CUresult>(driver.switches.dead_open_error));
    *address = cuda_sim::open(handle, current_device());
  });
}

CUresult cuIpcCloseMemHandle(CUdeviceptr address) {
  return api(Needs::context, [&] {
    if (driver.switches.blocking_free != 0) drain_under_lock();
    Import& import = out(find_import([&](const Import& it) { return it.address() == address; }));
    expect(import.device == current_device(), CUDA_ERROR_INVALID_CONTEXT);
    cuda_sim::close(import);
  });
}
