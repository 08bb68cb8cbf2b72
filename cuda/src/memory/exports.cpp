// SPDX-License-Identifier: Apache-2.0
// The pool's best-fit allocator, the export of foreign memory, and the freeing of idle blocks.
#include "memory/exports.hpp"

#include "memory/give_back_count.hpp"
#include "tensorlease/core/text.hpp"
#include "tensorlease/ipc/control_client.hpp"

namespace tensorlease::detail {

namespace {

using namespace std::chrono_literals;

constexpr std::uint64_t alignment = 512;
constexpr std::uint64_t min_usual_block = std::uint64_t{32} << 20;
constexpr std::uint64_t max_usual_block = std::uint64_t{1} << 30;

// An owner that frees waits this long for its keep-alive, in case it shares the block again.
constexpr Timeout owner_wait = 250ms;
constexpr std::size_t max_idle_vmm_blocks = 1024;

// What the driver knows about a foreign address. The constructor throws `NotExportable` for memory
// that cannot be shared. Each field is wide enough for the type that the driver writes into it.
struct PointerAttributes {
  explicit PointerAttributes(CUdeviceptr address) {
    std::array which{
        CU_POINTER_ATTRIBUTE_MEMORY_TYPE,      CU_POINTER_ATTRIBUTE_IS_MANAGED,
        CU_POINTER_ATTRIBUTE_MEMPOOL_HANDLE,   CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE,
        CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL,   CU_POINTER_ATTRIBUTE_BUFFER_ID,
        CU_POINTER_ATTRIBUTE_RANGE_START_ADDR, CU_POINTER_ATTRIBUTE_RANGE_SIZE};
    std::array<void*, which.size()> into{&type,   &managed,   &pool, &has_handle,
                                         &device, &buffer_id, &base, &size};
    driver().get_pointer_attributes(unsigned{which.size()}, which.data(), into.data(), address);
    if (managed != 0) throw NotExportable("it is managed memory");
    if (type != CU_MEMORYTYPE_DEVICE) throw NotExportable("it is not device memory");
    if (pool != nullptr) throw NotExportable("it is from a stream-ordered pool (cudaMallocAsync)");
  }

  unsigned type = 0;
  unsigned managed = 0;
  void* pool = nullptr;
  unsigned has_handle = 0;
  int device = 0;
  unsigned long long buffer_id = 0;
  CUdeviceptr base = 0;
  std::size_t size = 0;
};

}  // namespace

Exports::~Exports() {
  if (!server_) return;
  server_.reset();
  domain_.address_of(domain_.member().self()).remove_if_stale();
}

BlockSlice Exports::take(const Gpu& gpu, std::uint64_t size) {
  const std::lock_guard lock(mutex_);
  size = round_up(size, alignment);
  const auto best = free_ranges_.lower_bound({gpu.ordinal, size, 0, 0});
  if (best == free_ranges_.end() || get<0>(*best) != gpu.ordinal) return {};
  const auto [device, room, number, offset] = *best;
  const std::shared_ptr<ExportedBlock>& block = blocks_.at(number);
  if (room > size) add_free_range(*block, offset + size, room - size);
  remove_free_range(*block, offset);
  return add_slice_locked(block, offset, size);
}

BlockSlice Exports::grow(const Gpu& gpu, std::uint64_t size) {
  // New blocks are larger in a larger pool, so that the pool has few blocks.
  const std::uint64_t usual = std::clamp(pool_bytes(gpu) / 4, min_usual_block, max_usual_block);
  size = round_up(size, alignment);
  std::shared_ptr<ExportedBlock> block;
  try {
    block = ExportedBlock::allocate(domain_, gpu, std::max<std::uint64_t>(usual / size, 1) * size);
  } catch (const OutOfMemory&) {
    if (usual <= size) throw;
    block = ExportedBlock::allocate(domain_, gpu, size);
  }
  const std::lock_guard lock(mutex_);
  blocks_.emplace(block->ref.number, block);
  if (block->ref.size > size) add_free_range(*block, size, block->ref.size - size);
  return add_slice_locked(block, 0, size);
}

std::shared_ptr<ExportedBlock> Exports::find_vmm_block(CUdeviceptr address, std::uint64_t size) {
  for (auto next = by_base_.upper_bound(address); next != by_base_.begin();) {
    const std::shared_ptr<ExportedBlock>& block = blocks_.at((--next)->second);
    // A slice keeps all the allocations of its block, also those that their owner has released.
    if (!block->covers(address, size)) continue;
    if (block->ref.size > 2 * (size + block->vmm_allocations.front().size())) continue;
    if (block->is_still_mapped(address, size)) return block;
    next = by_base_.erase(next);
  }
  return nullptr;
}

std::shared_ptr<ExportedBlock> Exports::find_or_export(CUdeviceptr address, std::uint64_t size,
                                                       std::unique_lock<std::mutex>& lock) {
  if (std::shared_ptr<ExportedBlock> block = find_vmm_block(address, size)) return block;
  const PointerAttributes attributes(address);
  const bool has_handle = attributes.has_handle != 0;
  if (has_handle) {
    if (const std::uint64_t left = attributes.base + attributes.size - address; size > left) {
      throw InvalidArgument(cat("its block ends after ", left, " of them"));
    }
    const auto known = by_buffer_id_.find(attributes.buffer_id);
    if (known != by_buffer_id_.end()) return blocks_.at(known->second);
  }

  lock.unlock();
  const Gpu& gpu = gpu_at(attributes.device);
  std::shared_ptr<ExportedBlock> block =
      has_handle ? ExportedBlock::of_allocation(domain_, gpu, attributes.base, attributes.size,
                                                attributes.buffer_id)
                 : ExportedBlock::of_vmm_range(domain_, gpu, address, size);
  if (!has_handle) serve();
  lock.lock();
  blocks_.emplace(block->ref.number, block);
  if (has_handle) {
    by_buffer_id_.emplace(attributes.buffer_id, block->ref.number);
  } else {
    by_base_.emplace(block->ref.base, block->ref.number);
  }
  return block;
}

BlockSlice Exports::export_foreign(CUdeviceptr address, std::uint64_t size,
                                   const std::shared_ptr<void>& keep_alive, cuda::Owner owner) {
  std::shared_ptr<void> old_keep_alive;  // It is destroyed after the locks are released.
  const std::lock_guard one_at_a_time(foreign_mutex_);
  std::unique_lock lock(mutex_);
  const std::shared_ptr<ExportedBlock> block = find_or_export(address, size, lock);
  block->owner_frees = owner == cuda::Owner::frees;
  old_keep_alive = std::move(block->last_keep_alive);
  BlockSlice slice = add_slice_locked(block, address - block->ref.base, size);
  slice.keep_alive = keep_alive;
  slice.owner = owner;
  return slice;
}

BlockSlice Exports::add_slice_locked(const std::shared_ptr<ExportedBlock>& block,
                                     std::uint64_t offset, std::uint64_t size) {
  if (block->slice_count++ == 0) block->request_close(false);
  return {block, offset, size};
}

void Exports::release(BlockSlice slice) noexcept {
  const std::lock_guard lock(mutex_);
  release_locked(slice);
}

void Exports::release_locked(BlockSlice& slice) noexcept {
  ExportedBlock& block = *slice.block;
  if (block.is_pool) {
    std::uint64_t offset = slice.offset;
    std::uint64_t end = offset + slice.size;
    if (const auto after = block.free.find(end); after != block.free.end()) {
      end += after->second;
      remove_free_range(block, after->first);
    }
    if (const auto next = block.free.lower_bound(offset); next != block.free.begin()) {
      if (const auto [start, size] = *std::prev(next); start + size == offset) {
        offset = start;
        remove_free_range(block, offset);
      }
    }
    add_free_range(block, offset, end - offset);
  }
  if (--block.slice_count != 0) return;
  block.idle_since = Clock::now();
  if (slice.owner == cuda::Owner::frees && block.ref.method == ImportMethod::ipc_handle &&
      block.is_imported()) {
    std::swap(block.last_keep_alive, slice.keep_alive);
  }
}

void Exports::release_after(StorageId storage, BlockSlice slice) {
  const std::lock_guard lock(mutex_);
  limbo_.push_back({storage, std::move(slice)});
}

template <typename Item>
void Exports::destroy_unlocked(std::vector<Item>& items, std::unique_lock<std::mutex>& lock) {
  if (items.empty()) return;
  ++freeing_;
  lock.unlock();
  items.clear();
  ++give_back_count;
  --freeing_;
}

void Exports::reclaim(std::size_t budget) {
  std::vector<BlockSlice> ended;
  std::unique_lock lock(mutex_);
  for (budget = std::min(budget, limbo_.size()); budget > 0; --budget) {
    LimboEntry& oldest = limbo_.front();
    if (has_ended(domain_.member().region(), oldest.storage)) {
      release_locked(ended.emplace_back(std::move(oldest.slice)));
    } else {
      limbo_.push_back(std::move(oldest));
    }
    limbo_.pop_front();
  }
  destroy_unlocked(ended, lock);
}

void Exports::await_drops(DropStage stage, Timeout timeout, bool gives_up, std::uint64_t min_size) {
  std::map<std::shared_ptr<ExportedBlock>, std::uint32_t> awaited;
  {
    const std::lock_guard lock(mutex_);
    for (const auto& [number, block] : blocks_) {
      if (block->ref.size < min_size || block->slice_count == 0) continue;
      const std::uint32_t dropped = block->drops().dropped();
      if (!block->drops().have_reached(stage, dropped)) awaited.emplace(block, dropped);
    }
  }
  Deadline deadline(timeout);
  for (const auto& [block, count] : awaited) {
    while (!block->drops().have_reached(stage, count) && !deadline.passed()) sleep_for(50us);
    if (gives_up) block->drops().give_up_on(stage, count);
  }
}

void Exports::request_all_idle() {
  const std::lock_guard lock(mutex_);
  for (const auto& [number, block] : blocks_) {
    if (block->slice_count == 0) block->request_close(true);
  }
}

// Ranges of one segment can overlap in countless ways, and each is a block of its own.
void Exports::request_oldest_vmm_blocks() {
  if (by_base_.size() <= max_idle_vmm_blocks) return;
  std::vector<ExportedBlock*> idle;
  for (const auto& [base, number] : by_base_) {
    ExportedBlock& block = *blocks_.at(number);
    if (block.slice_count == 0 && !block.close_requested_at) idle.push_back(&block);
  }
  if (idle.size() <= max_idle_vmm_blocks) return;
  std::ranges::sort(idle, {}, &ExportedBlock::idle_since);
  idle.resize(idle.size() - max_idle_vmm_blocks / 2);
  for (ExportedBlock* block : idle) block->request_close(true);
}

void Exports::request_for_owners() {
  const bool checks_cached = freed_checks_.due();
  std::vector<std::shared_ptr<ExportedBlock>> cached;
  std::unique_lock lock(mutex_);
  const Clock::time_point now = Clock::now();
  for (const auto& [number, block] : blocks_) {
    if (block->is_pool || block->slice_count != 0 || now - block->idle_since < owner_wait) continue;
    if (block->owner_frees) block->request_close(true);
    if (checks_cached && !block->close_requested_at) cached.push_back(block);
  }
  request_oldest_vmm_blocks();
  lock.unlock();
  // An import or a retained VMM handle would keep memory that a caching owner has freed.
  for (const std::shared_ptr<ExportedBlock>& block : cached) {
    if (!block->is_freed()) continue;
    const std::lock_guard locked(mutex_);
    if (block->slice_count == 0) block->request_close(true);
  }
}

ExportedBlock* Exports::find_imported(CUdeviceptr base) {
  for (const auto& [buffer_id, number] : by_buffer_id_) {
    ExportedBlock& block = *blocks_.at(number);
    if (block.ref.base == base && block.is_imported()) return &block;
  }
  return nullptr;
}

std::optional<Clock::time_point> Exports::request_before_free(CUdeviceptr base) {
  const std::lock_guard lock(mutex_);
  const ExportedBlock* found = find_imported(base);
  if (found == nullptr) return std::nullopt;
  for (const auto& [number, block] : blocks_) {
    if (!block->is_pool && block->slice_count == 0) block->request_close(true);
  }
  return found->close_requested_at;
}

void Exports::defer_free(CUdeviceptr base, std::shared_ptr<void>& deferred_free) {
  const std::lock_guard lock(mutex_);
  for (const auto& [buffer_id, number] : by_buffer_id_) {
    ExportedBlock& block = *blocks_.at(number);
    if (block.ref.base != base || (block.slice_count == 0 && !block.is_imported())) continue;
    const auto free = [&gpu = block.gpu](const void* address) {
      try_in_context(gpu, [address](const Driver& calls) { calls.free(address_of(address)); });
    };
    if (!deferred_free) deferred_free.reset(to_pointer(base), free);
    block.deferred_free = deferred_free;
    block.owner_frees = true;
  }
}

bool Exports::free_closed_blocks(Clock::time_point since) {
  std::vector<std::shared_ptr<ExportedBlock>> gone;
  bool all_gone = true;
  std::unique_lock lock(mutex_);
  for (const auto& [number, block] : blocks_) {
    if (!block->close_requested_at) continue;
    if (block->is_imported()) {
      all_gone &= *block->close_requested_at < since;
    } else {
      gone.push_back(block);
    }
  }
  if (!gone.empty()) {
    for (const std::shared_ptr<ExportedBlock>& block : gone) {
      if (block->is_pool) remove_free_range(*block, 0);
      blocks_.erase(block->ref.number);
    }
    const auto is_gone = [this](const auto& entry) { return !blocks_.contains(entry.second); };
    std::erase_if(by_buffer_id_, is_gone);
    std::erase_if(by_base_, is_gone);
    destroy_unlocked(gone, lock);
  }
  return all_gone && freeing_.load() == 0;
}

bool Exports::needs_this_process() {
  const std::lock_guard lock(mutex_);
  return std::ranges::any_of(blocks_, [](const auto& entry) {
    return entry.second->ref.method != ImportMethod::fd_store;
  });
}

bool Exports::is_pool(std::uint32_t block) {
  const std::lock_guard lock(mutex_);
  return blocks_.at(block)->is_pool;
}

std::uint64_t Exports::pool_bytes(const Gpu& gpu) {
  const std::lock_guard lock(mutex_);
  std::uint64_t bytes = 0;
  for (const auto& [number, block] : blocks_) {
    if (block->is_pool && &block->gpu == &gpu) bytes += block->ref.size;
  }
  return bytes;
}

void Exports::add_free_range(ExportedBlock& block, std::uint64_t offset, std::uint64_t size) {
  block.free.emplace(offset, size);
  free_ranges_.emplace(block.gpu.ordinal, size, block.ref.number, offset);
}

void Exports::remove_free_range(ExportedBlock& block, std::uint64_t offset) {
  free_ranges_.erase(
      {block.gpu.ordinal, block.free.extract(offset).mapped(), block.ref.number, offset});
}

// The domain's own listener is shared by all members, so this server needs an address of its own.
void Exports::serve() {
  const Context context = domain_.member().context();
  const Address address = domain_.address_of(context.self);
  for (PeerDeadline deadline(context.lock_timeout); !server_; pause_before_retry(deadline)) {
    if (Fd listener = address.listen()) {
      server_ = std::make_unique<ControlServer>(
          std::move(listener), std::bind_front(&Exports::answer, this), [] { return true; });
      return;
    }
  }
}

void Exports::answer(const proto::Request& request, int /*listener*/, proto::Reply& reply,
                     ReplyFds& fds) {
  std::unique_lock lock(mutex_);
  const auto found = blocks_.find(request.vmm_descriptors().block());
  if (found == blocks_.end() || found->second->vmm_allocations.empty()) {
    throw DeviceError("it has no such block");
  }
  const std::shared_ptr<const ExportedBlock> block = found->second;
  lock.unlock();
  const ContextGuard guard(block->gpu);
  for (std::size_t i = request.vmm_descriptors().first();
       i < block->vmm_allocations.size() && fds.owned.size() < max_frame_fds; ++i) {
    fds.numbers.push_back(fds.owned.emplace_back(block->vmm_allocations[i].descriptor()).get());
    reply.add_vmm_sizes(block->vmm_allocations[i].size());
  }
}

}  // namespace tensorlease::detail
