// SPDX-License-Identifier: Apache-2.0
// The bindings for allocating in a domain, and for sending a worker's batches without a copy.
#include "allocation/allocation.hpp"

#include "arrays/block_owner.hpp"
#include "bindings/transfers.hpp"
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

  void enter() { scopes_.emplace_back(domain_, origin_); }
  void exit() noexcept {
    if (!scopes_.empty()) scopes_.pop_back();
  }

 private:
  Domain domain_;
  Origin origin_;
  std::vector<AllocationScope> scopes_;
};

// Sends objects by the snapshot policy, in the two steps that `Handover` describes.
class PyBatchSender {
 public:
  explicit PyBatchSender(PyQueue queue) : queue_(std::move(queue)) {}

  // Returns false if the object has been sent, because it has neither a block nor a large copy.
  bool put(nb::handle object) {
    handover_ = {};
    Handover handover;
    Message message = encode(object, queue_.domain, Sharing::snapshot, nullptr, &handover);
    if (!handover.has_claims() && !handover.has_missed()) {
      send(message);
      return false;
    }
    handover_ = std::move(handover);
    pending_ = std::move(message);
    return true;
  }

  void flush() {
    std::optional<Message> message = std::exchange(pending_, std::nullopt);
    if (!message) return;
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
  std::optional<Message> pending_;
};

const void* to_pointer(std::uintptr_t address) noexcept {
  return reinterpret_cast<const void*>(address);
}

bool is_born_shared(std::uintptr_t address) {
  const auto block = PrivateBlock::find(to_pointer(address));
  return block && block->origin() != Origin::message && block->is_sendable();
}

}  // namespace

void bind_allocation(nb::module_& module) {
  bind_block_owner(module);
  nb::class_<PyAllocating>(module, "_Allocating", nb::is_final())
      .def(nb::init<const Domain&, bool>(), "domain"_a, "for_worker"_a)
      .def("__enter__", &PyAllocating::enter)
      .def("__exit__", [](PyAllocating& self, const nb::args& /*error*/) { self.exit(); });

  using Sender = const PyBatchSender&;
  nb::class_<PyBatchSender>(module, "_BatchSender", nb::is_final())
      .def(nb::init<PyQueue>(), "queue"_a)
      .def("put", &PyBatchSender::put, "obj"_a.none())
      .def("flush", &PyBatchSender::flush)
      .def_prop_ro("has_missed", [](Sender self) { return self.handover().has_missed(); })
      .def_prop_ro("has_saved_a_copy",
                   [](Sender self) { return self.handover().has_saved_a_copy(); });

  module.def("_hook_torch_allocator", hook_torch_allocator);
  module.def("_hook_numpy_allocator", hook_numpy_allocator);
  module.def("_keep_freed_pages", keep_freed_pages);
  module.def("_private_block_bytes", PrivateBlock::counted_bytes);
  module.def("_is_born_shared", is_born_shared, "address"_a);
  module.def(
      "_share_block", [](std::uintptr_t address) { PrivateBlock::share(to_pointer(address)); },
      "address"_a);
}

}  // namespace tensorlease::python
