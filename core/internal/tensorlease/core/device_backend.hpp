// SPDX-License-Identifier: Apache-2.0
// All that the runtime knows of devices. The layer above implements it.
//
// A device storage is an ordinary slot whose extent has a descriptor instead of the bytes. So
// holds, queues, tickets and repair treat it like any other, and passing one on needs no driver.
#pragma once

#include <cstddef>

#include "tensorlease/core/holds.hpp"

namespace tensorlease::detail {

struct LocalHold;

/// What a process keeps beside its hold once its streams may be using the storage. A forked child
/// forgets those that it inherits.
class Attachment {
 public:
  Attachment(const Attachment&) = delete;
  Attachment& operator=(const Attachment&) = delete;

  /// Sees to it that whoever gets the storage next starts after the work queued on it so far.
  virtual void fence_writes() = 0;
  /// The last handle is gone. Releases `hold` once the streams have passed, then destroys itself.
  virtual void release_later(Hold hold) noexcept = 0;

 protected:
  Attachment() = default;
  ~Attachment() = default;
};

/// The address of a device storage in this process. The first call maps it.
std::byte* device_data(LocalHold& local);

}  // namespace tensorlease::detail
