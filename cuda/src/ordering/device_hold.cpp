// SPDX-License-Identifier: Apache-2.0
// Maps a storage, orders its streams, and decides when its hold can be released.
#include "ordering/device_hold.hpp"

#include "driver/captures.hpp"
#include "ordering/context_events.hpp"
#include "runtime.hpp"

namespace tensorlease::detail {

// An idle GPU passes an event within this time.
constexpr std::chrono::microseconds idle_gpu_delay{300};

DeviceHold::DeviceHold(Runtime& runtime, const LocalHold& local) noexcept
    : runtime_(runtime),
      id_{local.hold.slot, local.generation},
      size_(local.size),
      host_data_(local.data),
      record_(local.data != nullptr
                  ? nullptr
                  : &record_at<DeviceStorageRecord>(local.member->region(), local.hold.slot)) {}

DeviceHold& DeviceHold::of(LocalHold& local) {
  local.check_not_inherited();
  DeviceUse* known = local.device_use.load();
  if (known == nullptr) {
    auto made = std::make_unique<DeviceHold>(Runtime::of(*local.member), local);
    if (local.device_use.compare_exchange_strong(known, made.get())) return *made.release();
  }
  return static_cast<DeviceHold&>(*known);
}

void DeviceHold::produce(LocalHold& local, const Gpu& gpu, BlockSlice& slice, CUstream stream,
                         bool delays_release) {
  DeviceStorageRecord& record =
      *std::construct_at(&record_at<DeviceStorageRecord>(local.member->region(), local.hold.slot));
  record.device = gpu.uuid;
  record.offset = slice.offset;
  if (slice.block) record.block = slice.block->ref;

  DeviceHold& hold = of(local);
  const std::lock_guard lock(hold.mutex_);
  hold.add_stream(gpu, stream, delays_release);
  hold.map();
  hold.slice_ = std::move(slice);
}

DeviceHold::StreamUse& DeviceHold::add_stream(const Gpu& gpu, CUstream stream,
                                              bool delays_release) {
  // CU_STREAM_PER_THREAD names a different stream in each thread. The legacy stream is used
  // instead, since it is ordered with all of those streams.
  if (stream == CU_STREAM_LEGACY || stream == CU_STREAM_PER_THREAD) stream = nullptr;
  const bool is_private = size_ != 0 && is_private_stream(stream);
  if (!is_private) last_stream_ = stream;
  for (StreamUse& use : uses_) {
    if (use.gpu == &gpu && use.stream == stream) return use;
  }
  return uses_.emplace_back(StreamUse{&gpu, stream, delays_release, is_private});
}

void DeviceHold::map() {
  if (fence_) return;
  const Gpu& gpu = gpu_with(record_->device);
  const BlockRef& block = record_->block;
  if (block.method != ImportMethod::none) {
    // A process cannot open its own IPC handles, and already has its own blocks mapped.
    const bool is_own = block.exporter == runtime_.member().self();
    if (!is_own) import_ = runtime_.imports.open(gpu, block);
    const CUdeviceptr base = is_own ? block.base : import_->base();
    address_ = base + record_->offset;
    // This process's foreign memory is not indexed: sharing it again must make a new storage, which
    // has its own keep-alive.
    if (!is_own || runtime_.exports.is_pool(block.number)) {
      index_entry_ = runtime_.addresses.add(address_, {size_, base, block.size, id_});
    }
  }
  fence_.emplace(FenceUser{record_->fence, gpu});
}

void DeviceHold::order(StreamUse& use, FencePoint point) {
  if (point == use.ordered && record_->fence.failed.load() == 0) return;
  use.delays_release |= runtime_.fences.order(fence_.value(), use.stream, point);
  use.ordered = point;
}

std::byte* DeviceHold::use_on(std::optional<CUstream> stream) {
  const std::lock_guard lock(mutex_);
  map();
  StreamUse& use = add_stream(fence_.value().gpu, stream.value_or(last_stream_), true);
  order(use, record_->fence.latest.load());
  return to_pointer(address_);
}

bool DeviceHold::wait(Timeout timeout) {
  Fence& fence = record_->fence;
  return runtime_.fences.wait(fence, gpu_with(record_->device), fence.latest.load(), timeout);
}

std::byte* DeviceHold::pin(const Gpu& gpu, CUstream stream, Pinning pinning) {
  const std::lock_guard lock(mutex_);
  auto mapping = std::ranges::find(pins_, &gpu, [](const auto& known) { return &known->gpu(); });
  if (mapping == pins_.end()) {
    auto made = pinning == Pinning::required ? runtime_.pins.pin(gpu, host_data_, size_)
                                             : runtime_.pins.try_pin(gpu, host_data_, size_);
    if (made) mapping = pins_.insert(mapping, std::move(made));
  }
  add_stream(gpu, stream, true);
  return mapping == pins_.end() ? host_data_ : (*mapping)->on_host(host_data_);
}

void DeviceHold::record() {
  const std::lock_guard lock(mutex_);
  try {
    for (StreamUse& use : uses_) {
      if (use.is_private) continue;
      refuse_send_if_capturing(*use.gpu, use.stream);
      FencePoint latest;
      do {
        latest = record_->fence.latest.load();
        order(use, latest);
      } while (!runtime_.fences.add(fence_.value(), use.stream, latest));
      use.ordered = fence_.value().sent;
    }
  } catch (const ProducerGone&) {
    return;  // The receiver finds the failure in the fence.
  }
}

void DeviceHold::release_later(Hold hold) noexcept {
  // The driver may be shutting down, and the end of the process releases the hold anyway.
  if (is_exiting()) return runtime_.abandon(std::unique_ptr<DeviceHold>(this));
  hold_ = hold;
  if (index_entry_) runtime_.addresses.remove(*index_entry_);
  if (import_) {
    import_->drops().note_drop();
    polled_by_ = Clock::now() + idle_gpu_delay;
  }
  record_end_of_use();
  runtime_.release_when_drained(std::unique_ptr<DeviceHold>(this));
}

// NOLINTNEXTLINE(bugprone-exception-escape): the runtime has made the context events
void DeviceHold::record_end_of_use() noexcept {
  // A stream that is capturing would swallow an event, so a later context event stands in for it.
  const CaptureExclusion no_capture;
  if (host_data_ != nullptr && all_streams_.load() && !uses_.empty()) {
    // Every device can read pinned memory, also one that was first used after the pinning.
    for (const Gpu& gpu : gpus()) {
      if (is_in_use(gpu)) round_ = ContextEvents::get().record(gpu);
    }
    return;
  }
  const Gpu* covered = nullptr;
  for (const StreamUse& use : uses_) {
    bool recorded = use.gpu == covered || (!all_streams_.load() && !use.delays_release);
    if (!recorded && !all_streams_.load() && no_capture) {
      try_in_context<CurrentContext>(*use.gpu, [&](const Driver&) {
        events_.push_back(
            StreamEvent::on_stream(*use.gpu, use.stream, runtime_.fences.use_counters()));
        recorded = true;
      });
    }
    if (recorded) continue;
    round_ = ContextEvents::get().record(*use.gpu);
    covered = use.gpu;
  }
}

bool DeviceHold::is_drained() {
  if (!ContextEvents::get().has_passed(round_) ||
      !std::ranges::all_of(events_, &StreamEvent::has_passed))
    return false;
  if (!fence_ || fence_done_) return true;

  // A stream of this process may have yet to write `passed`, which lies in the storage's record.
  const Fence& fence = record_->fence;
  if (fence_->sent != FencePoint() && !fence.has_passed(fence_->sent) && fence.failed.load() == 0) {
    return false;
  }
  runtime_.fences.forget(*fence_);
  fence_done_ = true;
  if (fence.failed.load() == 0 || fence_->sent == FencePoint() || round_ != 0 ||
      std::ranges::all_of(uses_, &StreamUse::delays_release)) {
    return true;
  }
  // The host may have raised `passed` of a failed fence, and no event follows the queued write. Its
  // stream may be gone by now, so only a context event shows that the write has happened.
  round_ = ContextEvents::get().record(fence_->gpu);
  return false;
}

void DeviceHold::note_still_busy(Clock::time_point polled) noexcept {
  if (!polled_by_ || polled < *polled_by_) return;
  polled_by_.reset();
  import_->drops().note(DropStage::polled);
}

void DeviceHold::release() {
  hold_.release();
  if (polled_by_) import_->drops().note(DropStage::polled);
  if (import_) import_->drops().note(DropStage::released);
  if (slice_.block) runtime_.exports.release_after(id_, std::move(slice_));
}

}  // namespace tensorlease::detail
