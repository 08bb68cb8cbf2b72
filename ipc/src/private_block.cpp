// SPDX-License-Identifier: Apache-2.0
// The table of private blocks, their share of a domain, and their mappings around a fork.
#include "tensorlease/ipc/private_block.hpp"

#include <sys/mman.h>

#include <cstdlib>
#include <cstring>
#include <map>

#include "tensorlease/core/text.hpp"
#include "tensorlease/ipc/domain_state.hpp"

namespace tensorlease::detail {

namespace {

// After a fork each block may take two of the 65,530 mappings that Linux allows by default.
constexpr std::size_t max_blocks = 8192;
// Every page size is a multiple of this.
constexpr std::uintptr_t smallest_page = 4096;
constexpr int read_and_write = PROT_READ | PROT_WRITE;

// Relaxed: these change under the fork gate. A reader without the gate wants only a hint, or asks
// about a block whose address was handed to its thread after the block was added.
constinit std::atomic<std::size_t> block_count{0};
constinit std::atomic<std::size_t> counted_size{0};

const Region& region_of(const Storage& storage) noexcept {
  return StorageAccess::local(storage)->member->region();
}

std::size_t mapped_size(const Storage& storage) noexcept {
  return round_up(storage.size(), page_size());
}

// Maps a storage's part of the file over its usual addresses.
bool map_file_at(std::byte* data, const Storage& storage, int flags) noexcept {
  const Region& region = region_of(storage);
  const int fd = region.fd();
  return fd >= 0 && mmap(data, mapped_size(storage), read_and_write, flags | MAP_FIXED, fd,
                         static_cast<off_t>(region.offset_of(data))) != MAP_FAILED;
}

}  // namespace

// The fork gate guards the table. It is never destroyed, since a static destructor may free a
// block.
class PrivateBlockTable final : private ForkObserver {
 public:
  static auto& blocks() {
    static auto* const table = new PrivateBlockTable;
    return table->blocks_;
  }

 private:
  PrivateBlockTable() { observe_forks(); }

  void before_fork() noexcept override {
    for (const auto& [data, block] : blocks_) {
      if (block->is_sendable()) block->map_privately();
    }
  }
  void after_fork_in_child() noexcept override {
    for (const auto& [data, block] : blocks_) block->is_counted_ = false;
    counted_size.store(0, std::memory_order_relaxed);
  }

  std::map<const void*, std::shared_ptr<PrivateBlock>> blocks_;
};

// One process takes at most a quarter of the capacity, and nothing of the second half of the
// domain. Asking how full the domain is takes system calls, which a tiny share is not worth.
bool PrivateBlock::is_affordable(const Domain& domain, std::size_t size) {
  const Region& region = DomainState::of(domain).member().region();
  const std::uint64_t capacity = region.capacity();
  if (size > capacity / 4) return false;
  const std::uint64_t share = counted_bytes() + size;
  if (share <= capacity / 256) return true;
  if (share > capacity / 4 || region.fd() < 0) return false;
  const std::uint64_t used = region.committed_bytes();
  return used <= capacity / 2 && used <= region.room_in_backing().value_or(used);
}

std::size_t PrivateBlock::counted_bytes() noexcept {
  return counted_size.load(std::memory_order_relaxed);
}

bool PrivateBlock::add(const Storage& storage, Origin origin, Owner owner) {
  // A guarded handle's addresses are not those that a fork would have to map again.
  if (StorageAccess::local(storage)->is_guarded) return false;
  const auto block = std::make_shared<PrivateBlock>(storage, origin, owner);
  const ForkGate gate;
  auto& blocks = PrivateBlockTable::blocks();
  if (blocks.size() == max_blocks || !blocks.emplace(block->data_, block).second) return false;
  block_count.store(blocks.size(), std::memory_order_relaxed);
  if (block->is_counted_) counted_size.fetch_add(storage.size(), std::memory_order_relaxed);
  return true;
}

bool PrivateBlock::remove(const void* address) noexcept {
  if (reinterpret_cast<std::uintptr_t>(address) % smallest_page != 0 ||
      block_count.load(std::memory_order_relaxed) == 0) {
    return false;
  }
  // The block is declared first, because the last handle to a domain must not end under the gate.
  std::shared_ptr<PrivateBlock> block;
  const ForkGate gate;
  auto& blocks = PrivateBlockTable::blocks();
  auto entry = blocks.extract(address);
  if (!entry) return false;
  block = std::move(entry.mapped());
  block->is_removed_ = true;
  block_count.store(blocks.size(), std::memory_order_relaxed);
  if (block->is_counted_) counted_size.fetch_sub(block->storage_.size(), std::memory_order_relaxed);
  return true;
}

std::shared_ptr<PrivateBlock> PrivateBlock::find(const void* address) noexcept {
  if (block_count.load(std::memory_order_relaxed) == 0) return nullptr;
  const ForkGate gate;
  const auto& blocks = PrivateBlockTable::blocks();
  auto entry = blocks.upper_bound(address);
  if (entry == blocks.begin()) return nullptr;
  const std::shared_ptr<PrivateBlock>& block = (--entry)->second;
  return std::less<const void*>{}(address, block->data_ + block->storage_.size()) ? block : nullptr;
}

PrivateBlock::PrivateBlock(Storage storage, Origin origin, Owner owner)
    : storage_(std::move(storage)),
      data_(storage_.data()),
      origin_(origin),
      owner_(owner),
      is_counted_(origin != Origin::program) {}

PrivateBlock::~PrivateBlock() {
  if (!is_forked_ || map_shared()) return;
  // This process no longer sees the file at these addresses. Its hold stays until it ends, so that
  // no other storage comes to lie there.
  const ForkGate gate;
  // NOLINTNEXTLINE(bugprone-unhandled-exception-at-new): releasing the hold would corrupt tensors
  static auto* const kept = new std::vector<Storage>;
  kept->push_back(std::move(storage_));
}

bool PrivateBlock::is_sendable() const noexcept {
  const ForkGate gate;
  return !is_forked_ && !lent_;
}

bool PrivateBlock::is_abandoned() const noexcept {
  const ForkGate gate;
  return is_removed_ && is_sendable();
}

bool PrivateBlock::needs_passive_owner() const noexcept {
  const ForkGate gate;
  return origin_ == Origin::program && owner_ != Owner::passive && is_sendable();
}

void PrivateBlock::note_passive_owner() noexcept {
  const ForkGate gate;
  owner_ = Owner::passive;
}

void PrivateBlock::share() {
  const ForkGate gate;
  if (origin_ != Origin::program || owner_ != Owner::passive || !is_sendable()) return;
  lent_.emplace(Tensor(storage_, uint8, {static_cast<std::int64_t>(storage_.size())}));
}

// Replacing the mapping is atomic, so another thread's writes are not lost. Both processes go on
// holding the storage, whose bytes then show wherever they have not written.
void PrivateBlock::map_privately() noexcept {
  is_forked_ = true;
  if (map_file_at(data_, storage_, MAP_PRIVATE | MAP_NORESERVE)) return;
  // The program has closed the domain's descriptor, so only a copy can take the mapping's place.
  const std::size_t size = mapped_size(storage_);
  void* copy = mmap(nullptr, size, read_and_write, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (copy != MAP_FAILED) {
    std::memcpy(copy, data_, size);
    if (mremap(copy, size, size, MREMAP_MAYMOVE | MREMAP_FIXED, data_) != MAP_FAILED) return;
  }
  print_error("cannot give a forked child its own copy of an array",
              "there is no memory for it, or the process has too many mappings");
  std::abort();
}

bool PrivateBlock::map_shared() const noexcept {
  const ForkGate gate;
  // The heap of a child that could not be made a member must stay inaccessible.
  if (!StorageAccess::local(storage_)->member->self()) return true;
  if (!map_file_at(data_, storage_, MAP_SHARED)) return false;
  madvise(data_, mapped_size(storage_), MADV_DONTDUMP);
  madvise(data_, mapped_size(storage_), MADV_DONTFORK);
  return true;
}

}  // namespace tensorlease::detail
