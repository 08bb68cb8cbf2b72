// SPDX-License-Identifier: Apache-2.0
// The methods of `Storage`, and the counting of its handles.
#include "tensorlease/storage.hpp"

#include "tensorlease/core/guard.hpp"
#include "tensorlease/core/member.hpp"

namespace tensorlease {

Storage::Storage(const Storage& other) noexcept : hold_(other.hold_) {
  // Relaxed: `other` keeps the count above zero.
  if (hold_ != nullptr) hold_->handles.fetch_add(1, std::memory_order_relaxed);
}

void Storage::release() noexcept {
  // Release: pairs with Member::drop, so that this thread's use comes before the hold's release.
  std::uint32_t handles = hold_->handles.load(std::memory_order_relaxed);
  while (handles > 1) {
    if (hold_->handles.compare_exchange_weak(handles, handles - 1, std::memory_order_release,
                                             std::memory_order_relaxed)) {
      return;
    }
  }
  detail::Member::drop(*hold_);
}

bool Storage::is_alias_of(const Storage& other) const noexcept {
  return hold_ != nullptr && other.hold_ != nullptr &&
         (hold_->is_guarded || other.hold_->is_guarded) &&
         &detail::unguarded(*hold_) == &detail::unguarded(*other.hold_);
}

std::byte* Storage::data() const {
  if (hold_ == nullptr) return nullptr;
  hold_->member->check_joined();
  if (hold_->data == nullptr) [[unlikely]] {
    return detail::device_backend(hold_->device_type).data(*hold_);
  }
  return hold_->data;
}

bool Storage::on_device() const noexcept { return hold_ != nullptr && hold_->data == nullptr; }

std::size_t Storage::size() const noexcept { return hold_ == nullptr ? 0 : hold_->size; }

StorageId Storage::id() const noexcept {
  return hold_ == nullptr ? StorageId{} : StorageId{hold_->hold.slot, hold_->generation};
}

}  // namespace tensorlease
