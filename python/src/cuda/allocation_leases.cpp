// SPDX-License-Identifier: Apache-2.0
// Makes a torch storage one of several owners of its memory, as torch's own sharing does.
//
// A reference to the storage would not do: `resize_` frees the memory of a live storage, and FSDP
// calls it at every step. So the storage's deleter and context move into a shared pointer, and the
// storage gets a copy of that pointer. Dropping a lease runs no Python code.
#include <mutex>

#include "allocation/torch_layouts.hpp"
#include "arrays/arrays.hpp"
#include "cuda/torch_cuda.hpp"

namespace tensorlease::python {

namespace {

struct SharedAllocation {
  std::shared_ptr<void> owner;
  c10::Deleter stock_deleter;
};

// Two threads may send one storage at once. No Python code runs under this lock.
constinit std::mutex deleters_mutex;

void drop_share(void* context) { delete static_cast<SharedAllocation*>(context); }

c10::DataPtr& memory_of(nb::handle tensor) {
  return c10::memory_of(storage_implementation_of(tensor));
}

// A plain allocation has its data as its deleter's context.
struct StorageLayout {
  StorageLayout() {
    const nb::object sample = callbacks::sample_allocation();
    const c10::DataPtr& memory = memory_of(sample);
    const void* data = PyLong_AsVoidPtr(sample.attr("data_ptr")().ptr());
    is_known = memory.data == data && memory.context == data && memory.deleter != nullptr;
  }

  bool is_known;
};

}  // namespace

std::shared_ptr<void> lease_allocation(nb::handle tensor) {
  if (!load_once<StorageLayout>().is_known) {
    throw NotExportable(
        "cannot share a tensor of this version of torch in place, since its storages are laid out "
        "in an unknown way; use Domain.copy");
  }
  c10::DataPtr& memory = memory_of(tensor);
  const std::lock_guard lock(deleters_mutex);
  if (memory.context == nullptr) return nullptr;  // The storage does not own its memory.
  if (memory.deleter != drop_share) {
    // The storage stays the only owner until nothing can fail any more.
    auto share = std::make_unique<SharedAllocation>(SharedAllocation{nullptr, memory.deleter});
    auto owner = std::make_shared<std::unique_ptr<void, c10::Deleter>>(nullptr, memory.deleter);
    owner->reset(memory.context);
    share->owner = std::move(owner);
    memory.context = share.release();
    memory.deleter = drop_share;
  }
  return static_cast<const SharedAllocation*>(memory.context)->owner;
}

bool stand_in_for_leased(nb::handle empty, nb::handle tensor) {
  const c10::DataPtr& leased = memory_of(tensor);
  c10::DataPtr& stand_in = memory_of(empty);
  const std::lock_guard lock(deleters_mutex);
  if (leased.deleter != drop_share || stand_in.context != nullptr) return false;
  stand_in.data = leased.data;
  stand_in.deleter = static_cast<const SharedAllocation*>(leased.context)->stock_deleter;
  return true;
}

}  // namespace tensorlease::python
