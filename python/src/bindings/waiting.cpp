// SPDX-License-Identifier: Apache-2.0
// The classes `_Watch`, `_Bell` and `_Outgoing`, of which the package makes its calls for asyncio.
#include <nanobind/stl/optional.h>

#include "bindings/transfers.hpp"
#include "tensorlease/ipc/watch.hpp"

namespace tensorlease::python {

namespace {

using detail::Bell;
using detail::Watch;

// An object that is encoded, and not sent yet.
struct PyOutgoing {
  Message message;
};

// Returns nothing if more than `limit` bytes would have to be copied on the host. Raises
// `queue.Full` if a stopped member is in the way for `timeout`.
std::optional<PyOutgoing> encode_outgoing(nb::handle object, const Domain& domain,
                                          std::optional<std::uint64_t> limit, double timeout) {
  park_this_thread_at_exit();
  const CallDeadline deadline(to_timeout(timeout));
  static_cast<void>(CallDeadline::left());  // The first call of `left` starts the clock.
  try {
    std::optional<Message> message =
        limit ? encode_within({.bytes = *limit, .counts_gpu = false}, object, domain)
              : encode(object, domain, Sharing::copy);
    return message ? std::optional(PyOutgoing{*std::move(message)}) : std::nullopt;
  } catch (const std::exception& error) {
    if (!CallDeadline::passed() || !is_member_timeout(error)) throw;
  }
  raise_error(callbacks::queue_full.get());
}

template <typename Sink>
void send_outgoing(const PyOutgoing& self, const Sink& sink) {
  send_or_raise(sink, Timeout{0}, [&]() -> const Message& { return self.message; });
}

bool has_gpu_tensor(const PyOutgoing& self) {
  return std::ranges::any_of(self.message,
                             [](const auto& item) { return item.tensor.storage().on_device(); });
}

Watch watch_entry(const PyCatalog& from, nb::handle name, nb::handle newer_than) {
  const std::string key = parse_name(name);
  const std::uint64_t known = parse_count(newer_than, "the version");
  const CallDeadline deadline(Timeout{0});
  return may_wait([&] { return Watch::for_entry(from.catalog, key, known); });
}

Watch watch_subscribers(const PyTopic& of, nb::handle count) {
  return Watch::for_subscribers(of.topic, parse_count(count, "the number of subscribers"));
}

// Returns the keys of the watches for which `is_ready` is true.
template <typename IsReady>
nb::list select_ready(nb::handle watches, IsReady is_ready) {
  nb::list ready;
  for (const nb::handle item : watches) {
    const auto& watch = nb::cast<const Watch&>(item);
    if (is_ready(watch)) ready.append(watch.key());
  }
  return ready;
}

void bind_watch(nb::module_& module) {
  nb::class_<Watch>(module, "_Watch", nb::is_final())
      .def_static("to_receive", [](const PyQueue& from) { return Watch::to_receive(from.queue); })
      .def_static("to_receive",
                  [](const PySubscription& from) { return Watch::to_receive(from.subscription); })
      .def_static("to_send", [](const PyQueue& to) { return Watch::to_send(to.queue); })
      .def_static("to_send", [](const PyTopic& to) { return Watch::to_send(to.topic); })
      .def_static("for_subscribers", watch_subscribers)
      .def_static("for_entry", watch_entry)
      .def_static("select_ready",
                  [](nb::handle watches) {
                    return select_ready(watches, [](const Watch& one) { return one.is_ready(); });
                  })
      .def("is_ready", &Watch::is_ready)
      .def_prop_ro("key", &Watch::key)
      .def_prop_ro("domain_key", &Watch::domain_key);
}

void bind_bell(nb::module_& module) {
  nb::class_<Bell> type(module, "_Bell", nb::is_final());
  type.attr("CHECK_SECONDS") = std::chrono::duration<double>(Bell::check_period).count();
  type.def(nb::init<const Watch&>())
      .def("fileno", &Bell::fd)
      .def("arm", &Bell::arm)
      .def("arm_all",
           [](const Bell& self, nb::handle watches) {
             return select_ready(watches, [&](const Watch& one) { return self.arm(one); });
           })
      .def("drain", &Bell::drain)
      .def("close", &Bell::close);
}

}  // namespace

void bind_waiting(nb::module_& module) {
  bind_watch(module);
  bind_bell(module);
  using Self = const PyOutgoing&;
  nb::class_<PyOutgoing>(module, "_Outgoing", nb::is_final())
      .def_static("encode", encode_outgoing, nb::arg().none(), nb::arg(), nb::arg().none(),
                  nb::arg())
      .def("send", [](Self self, const PyQueue& to) { send_outgoing(self, to.queue); })
      .def("send", [](Self self, const PyTopic& to) { send_outgoing(self, to.topic); })
      .def("has_gpu_tensor", has_gpu_tensor);
}

}  // namespace tensorlease::python
