// SPDX-License-Identifier: Apache-2.0
#include "memory/exports.hpp"

#include "tensorlease/core/text.hpp"
#include "tensorlease/ipc/control_client.hpp"

namespace tensorlease::detail {

namespace {

using namespace std::chrono_literals;

constexpr std::uint64_t alignment = 512;
constexpr std::uint64_t smallest_block = std::uint64_t{32} << 20;
constexpr std::uint64_t most_spare = std::uint64_t{1} << 30;

// How long a block stays open for the next tensor: briefly if its owner waits to free it.
constexpr Timeout short_patience = 250ms;
constexpr Timeout long_patience = 2s;

// Each value has room for whatever type the driver writes.
struct PointerFacts {
  explicit PointerFacts(CUdeviceptr address) {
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

Loan Exports::take(const Gpu& gpu, std::uint64_t size) {
  const std::lock_guard lock(mutex_);
  return take_locked(gpu, size);
}

Loan Exports::take_locked(const Gpu& gpu, std::uint64_t size) {
  size = round_up(size, alignment);
  const auto best = holes_.lower_bound({gpu.ordinal, size, 0, 0});
  if (best == holes_.end() || get<0>(*best) != gpu.ordinal) return {};
  const auto [device, room, number, offset] = *best;
  const std::shared_ptr<Block>& block = blocks_.at(number);
  if (room > size) add_hole(*block, offset + size, room - size);
  remove_hole(*block, offset);
  return lend_locked(block, offset, size);
}

Loan Exports::grow(const Gpu& gpu, std::uint64_t size) {
  // Blocks grow with the pool, so that there are few of them.
  const std::uint64_t usual = std::clamp(pool_bytes(gpu) / 4, smallest_block, most_spare);
  size = round_up(size, alignment);
  std::shared_ptr<Block> block;
  try {
    block = Block::allocate(domain_, gpu, std::max<std::uint64_t>(usual / size, 1) * size);
  } catch (const OutOfMemory&) {
    if (usual <= size) throw;
    block = Block::allocate(domain_, gpu, size);
  }
  block->patience = long_patience;
  const std::lock_guard lock(mutex_);
  blocks_.emplace(block->ref.number, block);
  add_hole(*block, 0, block->ref.size);
  return take_locked(gpu, size);
}

std::shared_ptr<Block> Exports::find_chunks(CUdeviceptr address, std::uint64_t size) {
  for (auto next = by_base_.upper_bound(address); next != by_base_.begin();) {
    const std::shared_ptr<Block>& block = blocks_.at((--next)->second);
    if (!block->covers(address, size)) continue;
    if (block->is_still_mapped(address, size)) return block;
    next = by_base_.erase(next);
  }
  return nullptr;
}

std::shared_ptr<Block> Exports::find_or_export(CUdeviceptr address, std::uint64_t size,
                                               std::unique_lock<std::mutex>& lock) {
  if (std::shared_ptr<Block> block = find_chunks(address, size)) return block;
  const PointerFacts facts(address);
  const bool has_handle = facts.has_handle != 0;
  if (has_handle) {
    if (const std::uint64_t left = facts.base + facts.size - address; size > left) {
      throw InvalidArgument(cat("its block ends after ", left, " of them"));
    }
    const auto known = by_buffer_id_.find(facts.buffer_id);
    if (known != by_buffer_id_.end()) return blocks_.at(known->second);
  }

  lock.unlock();
  const Gpu& gpu = gpu_at(facts.device);
  std::shared_ptr<Block> block = has_handle
                                     ? Block::of_allocation(domain_, gpu, facts.base, facts.size)
                                     : Block::of_chunks(domain_, gpu, address, size);
  if (!has_handle) serve();
  lock.lock();
  blocks_.emplace(block->ref.number, block);
  if (has_handle) {
    by_buffer_id_.emplace(facts.buffer_id, block->ref.number);
  } else {
    by_base_.emplace(block->ref.base, block->ref.number);
  }
  return block;
}

Loan Exports::borrow(CUdeviceptr address, std::uint64_t size,
                     const std::shared_ptr<void>& keep_alive, cuda::Owner owner) {
  std::shared_ptr<void> old_anchor;
  const std::lock_guard one_at_a_time(borrowing_);
  std::unique_lock lock(mutex_);
  const std::shared_ptr<Block> block = find_or_export(address, size, lock);
  block->patience = owner == cuda::Owner::frees ? short_patience : long_patience;
  old_anchor = std::move(block->anchor);
  Loan loan = lend_locked(block, address - block->ref.base, size);
  loan.keep_alive = keep_alive;
  loan.owner = owner;
  return loan;
}

Loan Exports::lend_locked(const std::shared_ptr<Block>& block, std::uint64_t offset,
                          std::uint64_t size) {
  if (block->loans++ == 0) block->set_retiring(false);
  return {block, offset, size};
}

void Exports::end(Loan loan) noexcept {
  const std::lock_guard lock(mutex_);
  if (loan.block) end_locked(loan);
}

void Exports::end_locked(Loan& loan) noexcept {
  Block& block = *loan.block;
  if (block.is_pool) {
    std::uint64_t offset = loan.offset;
    std::uint64_t end = offset + loan.size;
    if (const auto after = block.free.find(end); after != block.free.end()) {
      end += after->second;
      remove_hole(block, after->first);
    }
    if (const auto next = block.free.lower_bound(offset); next != block.free.begin()) {
      if (const auto [start, size] = *std::prev(next); start + size == offset) {
        offset = start;
        remove_hole(block, offset);
      }
    }
    add_hole(block, offset, end - offset);
  }
  if (--block.loans != 0) return;
  block.idle_since = Clock::now();
  if (loan.owner == cuda::Owner::frees && block.ref.route == Route::handle && block.is_imported()) {
    std::swap(block.anchor, loan.keep_alive);
  }
}

void Exports::end_after(StorageId storage, Loan loan) {
  const std::lock_guard lock(mutex_);
  limbo_.push_back({storage, std::move(loan)});
}

void Exports::reclaim(std::size_t budget) {
  std::vector<Loan> ended;
  const std::lock_guard lock(mutex_);
  for (budget = std::min(budget, limbo_.size()); budget > 0; --budget) {
    InLimbo& oldest = limbo_.front();
    if (has_ended(domain_.member().region(), oldest.storage)) {
      end_locked(ended.emplace_back(std::move(oldest.loan)));
    } else {
      limbo_.push_back(std::move(oldest));
    }
    limbo_.pop_front();
  }
}

bool Exports::retire(bool all_idle) {
  std::vector<std::shared_ptr<Block>> gone;
  bool all_gone = true;
  {
    const std::lock_guard lock(mutex_);
    const Clock::time_point now = Clock::now();
    for (const auto& [number, block] : blocks_) {
      if (block->loans != 0 || (!all_idle && now - block->idle_since < block->patience)) continue;
      block->set_retiring(true);
      if (block->is_imported()) {
        all_gone = false;
      } else {
        gone.push_back(block);
      }
    }
    if (gone.empty()) return all_gone && freeing_.load() == 0;
    for (const std::shared_ptr<Block>& block : gone) {
      if (block->is_pool) remove_hole(*block, 0);
      blocks_.erase(block->ref.number);
    }
    const auto is_gone = [this](const auto& entry) { return !blocks_.contains(entry.second); };
    std::erase_if(by_buffer_id_, is_gone);
    std::erase_if(by_base_, is_gone);
    ++freeing_;
  }
  gone.clear();
  return --freeing_ == 0 && all_gone;
}

bool Exports::needs_this_process() {
  const std::lock_guard lock(mutex_);
  return std::ranges::any_of(
      blocks_, [](const auto& entry) { return entry.second->ref.route != Route::fd_store; });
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

void Exports::add_hole(Block& block, std::uint64_t offset, std::uint64_t size) {
  block.free.emplace(offset, size);
  holes_.emplace(block.gpu.ordinal, size, block.ref.number, offset);
}

void Exports::remove_hole(Block& block, std::uint64_t offset) {
  holes_.erase({block.gpu.ordinal, block.free.extract(offset).mapped(), block.ref.number, offset});
}

// The domain's own listener is shared by all members, so this one has an address of its own.
void Exports::serve() {
  if (server_) return;
  const Context context = domain_.member().context();
  const Address address = domain_.address_of(context.self);
  for (PeerDeadline deadline(context.lock_timeout); !server_; pause_before_retry(deadline)) {
    if (Fd listener = address.listen()) {
      server_ = std::make_unique<ControlServer>(
          std::move(listener), ControlServer::Service{nullptr, [] { return true; },
                                                      std::bind_front(&Exports::answer, this)});
      return;
    }
  }
}

std::vector<Fd> Exports::answer(const proto::Request& request, proto::Reply& reply) {
  std::unique_lock lock(mutex_);
  const auto found = blocks_.find(request.chunks().block());
  if (found == blocks_.end() || found->second->chunks.empty()) {
    throw DeviceError("it has no such block");
  }
  const std::shared_ptr<const Block> kept = found->second;
  lock.unlock();
  const Block& block = *kept;
  const Current current(block.gpu);
  std::vector<Fd> fds;
  for (std::size_t i = request.chunks().first();
       i < block.chunks.size() && fds.size() < max_frame_fds; ++i) {
    fds.push_back(block.chunks[i].descriptor());
    reply.add_chunk_sizes(block.chunks[i].size());
  }
  return fds;
}

}  // namespace tensorlease::detail
