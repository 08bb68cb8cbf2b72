// SPDX-License-Identifier: Apache-2.0
// The bindings for allocating in a domain, and for sending a worker's batches without a copy.
#include "allocation/allocation.hpp"

#include <thread>

#include "arrays/block_owner.hpp"
#include "bindings/transfers.hpp"
#include "codec/finalizers.hpp"
#include "codec/handover.hpp"

namespace tensorlease::python {

namespace {

using namespace nb::literals;
using Origin = PrivateBlock::Origin;

// A context manager. It is native, so that no signal handler runs between its work and the block.
class PyAllocating {
 public:
  PyAllocating(const Domain& domain, bool for_worker)
      : domain_(domain), origin_(for_worker ? Origin::worker : Origin::program) {}

  void enter() {
    scopes_.emplace_back(std::this_thread::get_id(), AllocationScope(domain_, origin_));
  }
  // A generator may be closed by another thread than the one that ran it.
  void exit() noexcept {
    if (scopes_.empty()) return;
    const auto own = std::ranges::find(scopes_.rbegin(), scopes_.rend(), std::this_thread::get_id(),
                                       &Entry::first);
    scopes_.erase(std::prev(own == scopes_.rend() ? scopes_.end() : own.base()));
  }

 private:
  using Entry = std::pair<std::thread::id, AllocationScope>;

  Domain domain_;
  Origin origin_;
  std::vector<Entry> scopes_;
};

// Sends objects by the snapshot policy, in the two steps that `Handover` describes. Only the thread
// of a worker's loop uses it.
class PyBatchSender {
 public:
  explicit PyBatchSender(PyQueue queue) : queue_(std::move(queue)) {}

  // Returns false if the object has been sent, because it has neither a block nor a large copy.
  bool put(nb::handle object) {
    handover_ = {};
    age_kept_pages();
    Handover handover;
    Message message = encode(object, queue_.domain, Sharing::snapshot, nullptr, &handover);
    if (!handover.has_claims() && !handover.has_missed()) {
      send(message);
      return false;
    }
    note_batch_size(handover.large_bytes());
    object_ = nb::borrow(object);
    handover_ = std::move(handover);
    pending_ = std::move(message);
    return true;
  }

  void flush() {
    std::optional<Message> message = std::exchange(pending_, std::nullopt);
    if (!message) return;
    // While the object exists, its blocks count as kept, and so are copied.
    nb::object object = std::move(object_);
    if (!handover_.has_claims() || !would_run_finalizers(object)) object.reset();
    handover_.finish(queue_.domain, *message);
    send(*message);
  }

  [[nodiscard]] const Handover& handover() const noexcept { return handover_; }

 private:
  void send(const Message& message) const {
    send_or_raise(queue_.queue, Timeout::max(), [&]() -> const Message& { return message; });
  }

  PyQueue queue_;
  Handover handover_;
  nb::object object_;
  std::optional<Message> pending_;
};

const void* to_pointer(std::uintptr_t address) noexcept {
  return reinterpret_cast<const void*>(address);
}

bool is_born_shared(std::uintptr_t address) {
  const auto block = PrivateBlock::find(to_pointer(address));
  return block && block->origin() != Origin::message && block->is_sendable();
}

void share_block(std::uintptr_t address) {
  if (const auto block = PrivateBlock::find(to_pointer(address))) block->share();
}

}  // namespace

void bind_allocation(nb::module_& module) {
  bind_block_owner(module);
  nb::class_<PyAllocating>(module, "_Allocating", nb::is_final())
      .def(nb::init<const Domain&, bool>(), "domain"_a, "for_worker"_a)
      .def("__enter__", &PyAllocating::enter, nb::lock_self())
      .def(
          "__exit__", [](PyAllocating& self, const nb::args& /*error*/) { self.exit(); },
          nb::lock_self());

  using Sender = const PyBatchSender&;
  nb::class_<PyBatchSender>(module, "_BatchSender", nb::is_final())
      .def(nb::init<PyQueue>(), "queue"_a)
      .def("put", &PyBatchSender::put, "obj"_a.none())
      .def("flush", &PyBatchSender::flush)
      .def_prop_ro("has_missed", [](Sender self) { return self.handover().has_missed(); })
      .def_prop_ro("has_claims", [](Sender self) { return self.handover().has_claims(); });

  module.def("_hook_torch_allocator", hook_torch_allocator);
  module.def("_hook_numpy_allocator", hook_numpy_allocator);
  module.def("_keep_freed_pages", keep_freed_pages);
  module.def("_private_block_bytes", PrivateBlock::counted_bytes);
  module.def("_is_born_shared", is_born_shared, "address"_a);
  module.def("_share_block", share_block, "address"_a);
}

}  // namespace tensorlease::python
