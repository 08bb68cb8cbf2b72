// SPDX-License-Identifier: Apache-2.0
#include "bindings/bindings.hpp"
#include "bindings/streams.hpp"

namespace tensorlease::python {

namespace {

using namespace nb::literals;

void put(const PyTopic& self, nb::handle object, Timeout patience) {
  send_or_raise(self.topic, patience, [&] { return encode(object, self.domain, Sharing::copy); });
}

nb::object take(const PySubscription& self, Timeout patience) {
  return receive_object(self.subscription, patience, Access::read_only);
}

bool wait_for_subscribers(const PyTopic& self, nb::handle number, std::optional<double> timeout) {
  const std::size_t count = to_count(number, "the number of subscribers");
  const Timeout patience = to_timeout(timeout);
  return may_wait([&] { return self.topic.wait_for_subscribers(count, patience); });
}

void bind_subscription(nb::module_& module) {
  using Self = const PySubscription&;
  nb::class_<PySubscription> type(module, "Subscription", nb::is_final());
  define_get(type, take, [](Self self) {
    return "the subscription to topic \"" + self.of.topic.name() + "\" has ended";
  });
  type.def("qsize", [](Self self) { return self.subscription.size(); })
      .def("ended", [](Self self) { return self.subscription.ended(); })
      .def("close", [](Self self) { self.subscription.close(); })
      .def("__enter__", [](nb::handle self) { return nb::borrow(self); })
      .def("__exit__", [](Self self, const nb::args& /*failure*/) { self.subscription.close(); })
      .def_prop_ro("topic", [](Self self) { return self.of; })
      .def("__reduce__", [](Self /*self*/) {
        throw nb::type_error(
            "a subscription belongs to its process; send the topic, and subscribe there");
      });
}

}  // namespace

const char* name_policy(TopicPolicy policy) noexcept {
  return policy == TopicPolicy::latest ? "latest" : "wait";
}

void bind_topic(nb::module_& module) {
  bind_subscription(module);
  using Self = const PyTopic&;
  nb::class_<PyTopic> type(module, "Topic", nb::is_final());
  define_put(type, put);
  type.def("subscribe",
           [](Self self) {
             return PySubscription{self, self.topic.subscribe()};
           })
      .def("subscribers", [](Self self) { return self.topic.subscribers(); })
      .def("wait_for_subscribers", wait_for_subscribers, "count"_a, "timeout"_a = nb::none())
      .def("close", [](Self self) { self.topic.close(); })
      .def("begin_sending", [](Self self) { self.topic.begin_sending(); })
      .def("finish_sending", [](Self self) { self.topic.finish_sending(); })
      .def_prop_ro("name", [](Self self) { return decode_name(self.topic.name()); })
      .def_prop_ro("policy", [](Self self) { return name_policy(self.topic.policy()); })
      .def_prop_ro("capacity", [](Self self) { return self.topic.capacity(); })
      .def_prop_ro("domain", [](Self self) { return self.domain; });
}

}  // namespace tensorlease::python
