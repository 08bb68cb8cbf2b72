// SPDX-License-Identifier: Apache-2.0
// Opens another process's block by each of the import methods.
#include "memory/imports.hpp"

#include <thread>

#include "memory/fd_store.hpp"
#include "memory/give_back_count.hpp"
#include "tensorlease/ipc/control_client.hpp"

namespace tensorlease::detail {

namespace {

constexpr int overlap_retries = 20;
constexpr std::chrono::milliseconds max_dying_time{200};

[[noreturn]] void throw_producer_gone() {
  throw ProducerGone(
      "its producer has ended, and its memory with it; only tensors from cuda::empty and "
      "cuda::copy outlive their producer");
}

}  // namespace

ImportedBlock::~ImportedBlock() {
  range_.reset();
  if (ipc_address_ != 0) {
    try_in_context(gpu_, [this](const Driver& calls) {
      if (calls.close_memory.retry(ipc_address_)) ipc_address_ = 0;
    });
  }
  if (ipc_address_ == 0 && hold_.word != nullptr) hold_.release();
  ++give_back_count;
}

DropCounts& ImportedBlock::drops() noexcept {
  if (hold_.word == nullptr) return unseen_drops_;
  return record_at<BlockRecord>(domain_.member().region(), hold_.slot).drops;
}

// The block's record is gone only if the exporter has ended, and then nobody waits for this import.
void ImportedBlock::hold_record() {
  Transaction transaction(domain_.member().context());
  if (generation_of(transaction.region, block_.record.slot) == block_.record.generation) {
    hold_ = add_hold(transaction, block_.record.slot);
  }
}

void ImportedBlock::map_from_fd_store() {
  const Fd descriptor = FdStore(domain_).get({block_.exporter, block_.number});
  if (!descriptor) throw ProducerGone("its block is no longer stored in the domain");
  range_.emplace(gpu_, block_.size).append(VmmAllocation::import(descriptor, block_.size));
}

void ImportedBlock::map_from_exporter() {
  range_.emplace(gpu_, block_.size);
  const Address address = domain_.address_of(block_.exporter);
  proto::Request request;
  proto::VmmDescriptors& wanted = *request.mutable_vmm_descriptors();
  wanted.set_block(block_.number);
  for (PeerDeadline deadline(domain_.member().context().lock_timeout); !range_->is_complete();) {
    const std::optional<Response> answer = send_request(address, request, deadline);
    // If the exporter has ended, the answer may be from a new member with the same id and address.
    if (!answer || is_reaped(domain_.member().region(), block_.exporter)) throw_producer_gone();
    const auto& sizes = answer->reply.vmm_sizes();
    if (answer->fds.empty() || std::ssize(answer->fds) != sizes.size()) {
      throw DeviceError("its producer's reply lacks the descriptors");
    }
    for (int i = 0; i < sizes.size(); ++i) {
      range_->append(VmmAllocation::import(answer->fds[i], sizes[i]));
    }
    wanted.set_first(wanted.first() + sizes.size());
  }
}

bool ImportedBlock::is_unwanted() const noexcept {
  const Region& region = domain_.member().region();
  return hold_.word == nullptr || is_reaped(region, block_.exporter) ||
         record_at<BlockRecord>(region, hold_.slot).close_requested.load() != 0;
}

CUdeviceptr ImportCache::open_handle(const BlockRef& block) {
  CUdeviceptr address = 0;
  for (int retries = 0; driver().open_memory.fails_with(
           CUDA_ERROR_ALREADY_MAPPED, &address, block.handle, CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS);
       ++retries) {
    if (retries == overlap_retries) driver().open_memory.fail(CUDA_ERROR_ALREADY_MAPPED);
    // The exporter has freed a block that is still open here, and has reused its address. The old
    // import is idle, or will be as soon as this process's streams are seen to be done with it.
    evict([&block](const ImportedBlock& other) {
      return other.block_.exporter == block.exporter && other.ipc_address_ != 0;
    });
    std::this_thread::sleep_for(std::chrono::milliseconds(retries));
  }
  return address;
}

std::shared_ptr<ImportedBlock> ImportCache::open(const Gpu& gpu, const BlockRef& block) {
  const auto is_gone = [&] { return reap_if_dead(domain_.member().region(), block.exporter); };
  // The contents of an open IPC handle are undefined after its exporter's death, so even a cached
  // import must not serve another tensor.
  if (block.method == ImportMethod::ipc_handle && is_gone()) throw_producer_gone();
  return get({block.exporter.bits(), block.number}, [&] {
    auto import = std::make_shared<ImportedBlock>(domain_, gpu, block);
    import->hold_record();
    const ContextGuard guard(gpu);
    try {
      if (block.method == ImportMethod::ipc_handle) import->ipc_address_ = open_handle(block);
      if (block.method == ImportMethod::ask_exporter) import->map_from_exporter();
      if (block.method == ImportMethod::fd_store) import->map_from_fd_store();
    } catch (const Error&) {
      if (block.method == ImportMethod::fd_store) throw;
      // A dying exporter loses its memory a moment before its liveness lock.
      for (Deadline deadline(max_dying_time); !deadline.passed();
           std::this_thread::sleep_for(std::chrono::milliseconds(1))) {
        if (is_gone()) throw_producer_gone();
      }
      throw;
    }
    return import;
  });
}

}  // namespace tensorlease::detail
