// SPDX-License-Identifier: Apache-2.0
// Maps heap chunks a second time, and registers that mapping with the driver.
#include "memory/pinning.hpp"

#include <sys/mman.h>

#include <cerrno>

#include "tensorlease/core/device_backend.hpp"
#include "tensorlease/core/text.hpp"

namespace tensorlease::detail {

// This constructor delegates, so that the destructor cleans up if the body throws.
PinnedMapping::PinnedMapping(const Context& context, const Gpu& gpu, std::uint64_t first_chunk,
                             std::uint64_t chunks)
    : PinnedMapping(gpu, context.region.heap + first_chunk * chunk_size, chunks * chunk_size) {
  pins_.reserve(chunks);
  for (std::uint64_t chunk = first_chunk; chunk < first_chunk + chunks; ++chunk) {
    pins_.push_back(pin_chunk(context, static_cast<std::uint32_t>(chunk)));
  }
  void* host = mmap(nullptr, size_, PROT_READ | PROT_WRITE, MAP_SHARED, context.region.fd(),
                    static_cast<off_t>(context.region.offset_of(original_)));
  if (host == MAP_FAILED) throw_system_error(cat("cannot map ", format_bytes(size_)), errno);
  host_ = static_cast<std::byte*>(host);
  madvise(host_, size_, MADV_DONTFORK);
  madvise(host_, size_, MADV_DONTDUMP);

  const ContextGuard guard(gpu);
  driver().register_host(host_, size_, CU_MEMHOSTREGISTER_PORTABLE | CU_MEMHOSTREGISTER_DEVICEMAP);
  registered_ = true;
  driver().get_device_pointer(&device_, host_, 0);
}

PinnedMapping::~PinnedMapping() {
  if (registered_) {
    try_in_context(
        gpu_, [this](const Driver& calls) { registered_ = !calls.unregister_host.retry(host_); });
  }
  // If unregistering failed, the driver still uses the pages, so they must never be replaced.
  if (registered_) return;
  if (host_ != nullptr) munmap(host_, size_);
  for (const Hold& pin : pins_) pin.release();
}

std::shared_ptr<PinnedMapping> PinCache::pin(const Gpu& gpu, const void* data, std::uint64_t size) {
  const std::uint64_t offset = static_cast<const std::byte*>(data) - member_.region().heap;
  const std::uint64_t first = offset / chunk_size;
  const std::uint64_t last = (offset + std::max<std::uint64_t>(size, 1) - 1) / chunk_size;
  const auto open = [&] {
    return std::make_shared<PinnedMapping>(member_.context(), gpu, first, last + 1 - first);
  };
  const auto covers = [&](const auto& key) {
    const auto& [device, from, to] = key;
    return device == gpu.ordinal && from <= first && to >= last;
  };
  try {
    return get({gpu.ordinal, first, last}, open, covers);
  } catch (const OutOfMemory&) {
    if (!evict_idle()) throw;
  }
  return get({gpu.ordinal, first, last}, open, covers);
}

std::shared_ptr<PinnedMapping> PinCache::try_pin(const Gpu& gpu, const void* data,
                                                 std::uint64_t size) {
  try {
    return pin(gpu, data, size);
  } catch (const DeviceError&) {
    return nullptr;
  } catch (const OutOfMemory&) {
    return nullptr;
  }
}

}  // namespace tensorlease::detail
