// SPDX-License-Identifier: Apache-2.0
#include "ordering/device_hold.hpp"

#include "runtime.hpp"

namespace tensorlease::detail {

DeviceHold::DeviceHold(Runtime& runtime, const LocalHold& local) noexcept
    : runtime_(runtime),
      id_{local.hold.slot, local.generation},
      size_(local.size),
      host_data_(local.data),
      descriptor_(local.data != nullptr
                      ? nullptr
                      : &record_at<Descriptor>(local.member->region(), local.hold.slot)) {}

DeviceHold& DeviceHold::of(LocalHold& local) {
  local.check_not_inherited();
  DeviceUse* known = local.device_use.load();
  if (known == nullptr) {
    auto made = std::make_unique<DeviceHold>(Runtime::of(*local.member), local);
    if (local.device_use.compare_exchange_strong(known, made.get())) return *made.release();
  }
  return static_cast<DeviceHold&>(*known);
}

DeviceHold& DeviceHold::produce(LocalHold& local, const Gpu& gpu, Loan& loan, CUstream stream,
                                bool outlast_stream) {
  Descriptor& descriptor =
      *std::construct_at(&record_at<Descriptor>(local.member->region(), local.hold.slot));
  descriptor.device = gpu.uuid;
  descriptor.offset = loan.offset;
  if (loan.block) descriptor.block = loan.block->ref;

  DeviceHold& hold = of(local);
  const std::lock_guard lock(hold.mutex_);
  hold.name_stream(gpu, stream, outlast_stream);
  hold.map();
  hold.loan_ = std::move(loan);
  return hold;
}

DeviceHold::Use& DeviceHold::name_stream(const Gpu& gpu, CUstream stream, bool outlast) {
  // The per-thread stream means another stream in another thread. The legacy stream is ordered
  // with all of them.
  if (stream == CU_STREAM_LEGACY || stream == CU_STREAM_PER_THREAD) stream = nullptr;
  last_stream_ = stream;
  for (Use& use : uses_) {
    if (use.gpu == &gpu && use.stream == stream) return use;
  }
  return uses_.emplace_back(Use{&gpu, stream, outlast});
}

void DeviceHold::map() {
  if (fence_) return;
  const Gpu& gpu = gpu_with(descriptor_->device);
  const BlockRef& block = descriptor_->block;
  if (block.route != Route::none) {
    // A process cannot open its own handles, and need not.
    const bool is_own = block.exporter == runtime_.member().self();
    if (!is_own) import_ = runtime_.imports.open(gpu, block);
    const CUdeviceptr base = is_own ? block.base : import_->base();
    address_ = base + descriptor_->offset;
    // Sharing someone else's memory again makes a storage of its own, with its own keep-alive.
    listed_ = !is_own || runtime_.exports.is_pool(block.number);
    if (listed_) runtime_.list({address_, size_, base, block.size, id_, this});
  }
  fence_.emplace(FenceUser{descriptor_->fence, gpu});
}

void DeviceHold::order(Use& use, FencePoint point) {
  if (point == use.ordered && descriptor_->fence.failed.load() == 0) return;
  use.outlast |= runtime_.fences.order(fence_.value(), use.stream, point);
  use.ordered = point;
}

std::byte* DeviceHold::use_locked(CUstream stream) {
  map();
  order(name_stream(fence_.value().gpu, stream, true), descriptor_->fence.latest.load());
  return to_pointer(address_);
}

std::byte* DeviceHold::use_on(CUstream stream) {
  const std::lock_guard lock(mutex_);
  return use_locked(stream);
}

std::byte* DeviceHold::use_on_last_stream() {
  const std::lock_guard lock(mutex_);
  return use_locked(last_stream_);
}

bool DeviceHold::wait(Timeout timeout) {
  Fence& fence = descriptor_->fence;
  return runtime_.fences.wait(fence, &gpu_with(descriptor_->device), fence.latest.load(), timeout);
}

std::byte* DeviceHold::pin(const Gpu& gpu, CUstream stream) {
  const std::lock_guard lock(mutex_);
  auto window = std::ranges::find(windows_, &gpu, [](const auto& known) { return &known->gpu(); });
  if (window == windows_.end()) {
    window = windows_.insert(window, runtime_.windows.over(gpu, host_data_, size_));
  }
  name_stream(gpu, stream, true);
  return (*window)->on_host(host_data_);
}

void DeviceHold::fence_writes() {
  if (size_ != 0) record();
}

void DeviceHold::record() {
  const std::lock_guard lock(mutex_);
  try {
    for (Use& use : uses_) {
      FencePoint latest;
      do {
        latest = descriptor_->fence.latest.load();
        order(use, latest);
      } while (!runtime_.fences.add(fence_.value(), use.stream, latest));
      use.ordered = fence_.value().sent;
    }
  } catch (const ProducerGone&) {
    return;  // the receiver learns that from the storage
  }
}

void DeviceHold::release_later(Hold hold) noexcept {
  // The end of the process releases it.
  if (is_exiting()) return runtime_.abandon(std::unique_ptr<DeviceHold>(this));
  hold_ = hold;
  if (listed_) runtime_.unlist(address_, this);
  for (const Use& use : uses_) {
    bool marked = false;
    if (!all_streams_.load()) {
      if (!use.outlast) continue;
      clean_up(*use.gpu, [&](const Driver&) {
        marks_.push_back(Mark::on_stream(*use.gpu, use.stream, runtime_.fences.use_counters()));
        marked = true;
      });
    }
    if (!marked) round_ = runtime_.request_round(*use.gpu);
  }
  runtime_.release_when_drained(std::unique_ptr<DeviceHold>(this));
}

bool DeviceHold::is_drained() {
  if (!runtime_.has_passed(round_) || !std::ranges::all_of(marks_, &Mark::has_passed)) return false;
  if (!fence_ || settled_) return true;

  // A stream of this process may have yet to write to the descriptor.
  const Fence& fence = descriptor_->fence;
  if (fence_->sent != FencePoint() && !fence.has_passed(fence_->sent) && fence.failed.load() == 0) {
    return false;
  }
  runtime_.fences.forget(*fence_);
  settled_ = true;
  if (fence.failed.load() == 0 || !fence_->watched) return true;
  // After a rescue, `passed` no longer tells.
  round_ = runtime_.request_round(fence_->gpu);
  return false;
}

void DeviceHold::release() {
  hold_.release();
  if (loan_.block) runtime_.exports.end_after(id_, std::move(loan_));
}

}  // namespace tensorlease::detail
