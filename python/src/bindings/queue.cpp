// SPDX-License-Identifier: Apache-2.0
// The bindings of `Queue`.
#include "bindings/transfers.hpp"

namespace tensorlease::python {

namespace {

// Returns the size of the message's payload and tensors.
std::size_t put(const PyQueue& self, nb::handle object, Timeout timeout) {
  PendingTickets tickets{self.queue};
  std::size_t size = 0;
  try {
    send_or_raise(self.queue, timeout, [&] {
      Message message = encode(object, self.domain, self.sharing, &tickets);
      size = message.payload().size();
      for (const auto& item : message) size += item.tensor.nbytes();
      return message;
    });
  } catch (const std::exception&) {
    tickets.revoke();
    throw;
  }
  return size;
}

// multiprocessing/_watcher.py says what a bell is. This is one native call, so that no signal
// handler can run between the two steps.
std::size_t put_and_ring(const PyQueue& self, const PyQueue& bell, nb::handle object,
                         std::optional<double> timeout) {
  const std::size_t size = put(self, object, to_timeout(timeout));
  if (bell.queue.size() != 0) may_wait([&] { return bell.queue.receive(Timeout{0}); });
  return size;
}

nb::object take(const PyQueue& self, Timeout timeout) {
  return receive_object(self.queue, timeout, Writability::as_sent);
}

nb::object take_many(const PyQueue& self, std::size_t limit, Timeout timeout) {
  return receive_objects(self.queue, limit, timeout, Writability::as_sent);
}

std::optional<std::size_t> capacity(const PyQueue& self) {
  const std::size_t limit = self.queue.capacity();
  return limit == Queue::unbounded ? std::nullopt : std::optional(limit);
}

template <Sharing sharing>
PyQueue with_policy(const PyQueue& self) {
  return {self.domain, self.queue, sharing};
}

}  // namespace

void bind_queue(nb::module_& module) {
  using Self = const PyQueue&;
  PublicClass<PyQueue> type(module, "Queue");
  define_sending<&PyQueue::queue>(type, put);
  define_receiving(type, take, take_many,
                   [](Self self) { return "queue \"" + self.queue.name() + "\" has ended"; });
  type.def("qsize", [](Self self) { return self.queue.size(); })
      .def("empty", [](Self self) { return self.queue.size() == 0; })
      .def("full", [](Self self) { return self.queue.size() >= self.queue.capacity(); })
      .def("ended", [](Self self) { return self.queue.ended(); })
      .def_prop_ro("capacity", capacity)
      .def("_put_and_ring", put_and_ring, nb::arg(), nb::arg().none(), nb::arg().none())
      .def("_in_place", with_policy<Sharing::in_place>)
      .def("_by_snapshot", with_policy<Sharing::snapshot>);
}

}  // namespace tensorlease::python
