// SPDX-License-Identifier: Apache-2.0
// The bindings of `Topic` and `Subscription`.
#include "bindings/transfers.hpp"
#include "tensorlease/ipc/stats_fields.hpp"

namespace tensorlease::python {

namespace {

using namespace nb::literals;

void put(const PyTopic& self, nb::handle object, Timeout timeout) {
  send_or_raise(self.topic, timeout, [&] { return encode(object, self.domain, Sharing::copy); });
}

nb::object take(const PySubscription& self, Timeout timeout) {
  return receive_object(self.subscription, timeout, Writability::read_only);
}

nb::object take_many(const PySubscription& self, std::size_t limit, Timeout timeout) {
  return receive_objects(self.subscription, limit, timeout, Writability::read_only);
}

PySubscription subscribe(const PyTopic& self) { return {self, self.topic.subscribe()}; }

bool wait_for_subscribers(const PyTopic& self, nb::handle number, std::optional<double> timeout) {
  const std::size_t count = parse_count(number, "the number of subscribers");
  const Timeout limit = to_timeout(timeout);
  return may_wait([&] { return self.topic.wait_for_subscribers(count, limit); });
}

void bind_subscription(nb::module_& module) {
  using Self = const PySubscription&;
  PublicClass<PySubscription> type(module, "Subscription");
  define_receiving(type, take, take_many, [](Self self) {
    return "the subscription to topic \"" + self.source.topic.name() + "\" has ended";
  });
  type.def("qsize", [](Self self) { return self.subscription.size(); })
      .def("ended", [](Self self) { return self.subscription.ended(); })
      .def("close", [](Self self) { self.subscription.close(); })
      .def("__enter__", [](nb::handle self) { return nb::borrow(self); })
      .def("__exit__", [](Self self, const nb::args& /*failure*/) { self.subscription.close(); })
      .def_prop_ro("topic", [](Self self) { return self.source; })
      .def("__reduce__", [](Self /*self*/) {
        throw nb::type_error(
            "a subscription belongs to its process; send the topic, and subscribe there");
      });
}

}  // namespace

void bind_topic(nb::module_& module) {
  bind_subscription(module);
  using Self = const PyTopic&;
  PublicClass<PyTopic> type(module, "Topic");
  define_sending<&PyTopic::topic>(type, put);
  type.def("subscribe", subscribe)
      .def("subscribers", [](Self self) { return self.topic.subscribers(); })
      .def("wait_for_subscribers", wait_for_subscribers, "count"_a, "timeout"_a = nb::none())
      .def_prop_ro("policy", [](Self self) { return detail::enum_name(self.topic.policy()); })
      .def_prop_ro("capacity", [](Self self) { return self.topic.capacity(); });
}

}  // namespace tensorlease::python
