// SPDX-License-Identifier: Apache-2.0
#include "memory/imports.hpp"

#include <thread>

#include "memory/fd_store.hpp"
#include "tensorlease/core/text.hpp"
#include "tensorlease/ipc/control_client.hpp"

namespace tensorlease::detail {

namespace {

constexpr Timeout longest_idle = std::chrono::seconds(10);
constexpr int overlap_retries = 20;

[[noreturn]] void throw_producer_gone() {
  throw ProducerGone(
      "its producer has ended, and its memory with it; only tensors from cuda::empty and "
      "cuda::copy outlive their producer");
}

}  // namespace

Import::~Import() {
  range_.reset();
  if (opened_ != 0) {
    clean_up(gpu_, [this](const Driver& calls) {
      if (calls.close_memory.insist(opened_)) opened_ = 0;
    });
  }
  if (opened_ == 0 && hold_.word != nullptr) hold_.release();
}

// The record is gone only if the exporter is, and then nobody waits for this import.
void Import::hold_record() {
  Transaction transaction(domain_.member().context());
  if (generation_of(transaction.region, block_.record.slot) == block_.record.generation) {
    hold_ = add_hold(transaction, block_.record.slot);
  }
}

void Import::map_deposit() {
  const Fd descriptor = FdStore(domain_).get({block_.exporter, block_.number});
  if (!descriptor) throw ProducerGone("its block is no longer deposited in the domain");
  range_.emplace(gpu_, block_.size).append(VmmChunk::import(descriptor, block_.size));
}

void Import::map_chunks() {
  range_.emplace(gpu_, block_.size);
  const Address address = domain_.address_of(block_.exporter);
  proto::Request request;
  request.mutable_chunks()->set_block(block_.number);
  for (PeerDeadline deadline(domain_.member().context().lock_timeout); !range_->is_complete();) {
    const std::optional<Response> answer = send_request(address, request, deadline);
    // Another member may have the exporter's id, and so its address, by now.
    if (!answer || is_reaped(domain_.member().region(), block_.exporter)) throw_producer_gone();
    if (answer->fds.empty() || std::ssize(answer->fds) != answer->reply.chunk_sizes_size()) {
      throw DeviceError("its producer's reply lacks the descriptors");
    }
    for (int i = 0; i < answer->reply.chunk_sizes_size(); ++i) {
      range_->append(VmmChunk::import(answer->fds[i], answer->reply.chunk_sizes(i)));
    }
    request.mutable_chunks()->set_first(request.chunks().first() +
                                        answer->reply.chunk_sizes_size());
  }
}

bool Import::is_unwanted() const noexcept {
  const Region& region = domain_.member().region();
  return hold_.word == nullptr || is_reaped(region, block_.exporter) ||
         record_at<BlockRecord>(region, hold_.slot).retiring.load() != 0;
}

void Imports::open_handle(Import& import) {
  for (int retries = 0;; ++retries) {
    CUdeviceptr address = 0;
    const CUresult result = driver().open_memory.attempt(&address, import.block_.handle,
                                                         CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS);
    if (result == CUDA_SUCCESS) {
      import.opened_ = address;
      return;
    }
    if (result != CUDA_ERROR_ALREADY_MAPPED || retries == overlap_retries) {
      driver().open_memory.fail(result);
    }
    // The exporter has freed a block that is still open here, and reused its address. That import
    // is idle, or will be as soon as this process's streams are seen to have passed it.
    cache_.evict(longest_idle, [&import](const Import& other) {
      return other.block_.exporter == import.block_.exporter && other.opened_ != 0;
    });
    std::this_thread::sleep_for(std::chrono::milliseconds(retries));
  }
}

std::shared_ptr<Import> Imports::open(const Gpu& gpu, const BlockRef& block) {
  const auto is_gone = [&] { return reap_if_dead(domain_.member().region(), block.exporter); };
  // What an open handle shows after its exporter's death is undefined, so it serves no new tensor.
  if (block.route == Route::handle && is_gone()) throw_producer_gone();
  return cache_.get({block.exporter.bits(), block.number}, [&] {
    auto import = std::make_shared<Import>(domain_, gpu, block);
    import->hold_record();
    const Current current(gpu);
    try {
      if (block.route == Route::handle) open_handle(*import);
      if (block.route == Route::exporter) import->map_chunks();
      if (block.route == Route::fd_store) import->map_deposit();
    } catch (const Error&) {
      if (block.route != Route::fd_store && is_gone()) throw_producer_gone();
      throw;
    }
    return import;
  });
}

void Imports::evict(bool all_idle) {
  cache_.evict(all_idle ? Timeout{0} : longest_idle, std::mem_fn(&Import::is_unwanted));
}

}  // namespace tensorlease::detail
