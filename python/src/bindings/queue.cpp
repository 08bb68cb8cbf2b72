// SPDX-License-Identifier: Apache-2.0
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>

#include "bindings/bindings.hpp"
#include "bindings/streams.hpp"

namespace tensorlease::python {

namespace {

using namespace nb::literals;

void put(const PyQueue& self, nb::handle object, Timeout patience) {
  Loans loans{self.queue};
  try {
    send_or_raise(self.queue, patience,
                  [&] { return encode(object, self.domain, self.sharing, &loans); });
  } catch (const std::exception&) {
    loans.take_back();
    throw;
  }
}

nb::object take(const PyQueue& self, Timeout patience) {
  return receive_object(self.queue, patience, Access::as_sent);
}

std::optional<std::size_t> capacity(const PyQueue& self) {
  const std::size_t limit = self.queue.capacity();
  return limit == Queue::unbounded ? std::nullopt : std::optional(limit);
}

}  // namespace

void bind_queue(nb::module_& module) {
  using Self = const PyQueue&;
  nb::class_<PyQueue> type(module, "Queue", nb::is_final());
  define_put(type, put);
  define_get(type, take, [](Self self) { return "queue \"" + self.queue.name() + "\" has ended"; });
  type.def("qsize", [](Self self) { return self.queue.size(); })
      .def("empty", [](Self self) { return self.queue.size() == 0; })
      .def("full", [](Self self) { return self.queue.size() >= self.queue.capacity(); })
      .def("close", [](Self self) { self.queue.close(); })
      .def("ended", [](Self self) { return self.queue.ended(); })
      .def("begin_sending", [](Self self) { self.queue.begin_sending(); })
      .def("finish_sending", [](Self self) { self.queue.finish_sending(); })
      .def_prop_ro("name", [](Self self) { return decode_name(self.queue.name()); })
      .def_prop_ro("capacity", capacity)
      .def_prop_ro("domain", [](Self self) { return self.domain; })
      .def("_in_place", [](Self self) {
        return PyQueue{self.domain, self.queue, Sharing::in_place};
      });
}

}  // namespace tensorlease::python
