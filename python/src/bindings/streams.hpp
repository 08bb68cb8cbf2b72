// SPDX-License-Identifier: Apache-2.0
// Sending and receiving as Python's queues do, for queues and topics alike.
#pragma once

#include <nanobind/stl/optional.h>

#include <optional>

#include "bindings/daemon_threads.hpp"
#include "bindings/gil.hpp"
#include "codec/codec.hpp"
#include "tensorlease/ipc/redelivery.hpp"

namespace tensorlease::python {

using detail::CallDeadline;

inline Timeout to_timeout(bool block, std::optional<double> seconds) {
  return block ? to_timeout(seconds) : Timeout{0};
}

[[noreturn]] void raise_full();
[[noreturn]] void raise_empty();

/// Whether the exception being handled says that a stopped member was in the way.
bool is_timeout();
/// Whether the exception being handled, which came from decoding a message, is no fault of that
/// message: it is a timeout, or a signal handler's.
bool is_interruption();

/// Sends what `make_message()` returns, which is called once. Raises `queue.Full` if that and the
/// wait for room take longer than `timeout`.
template <typename Sink, typename MakeMessage>
void send_or_raise(const Sink& sink, Timeout timeout, MakeMessage make_message) {
  park_this_thread_at_exit();
  const CallDeadline deadline(timeout);
  static_cast<void>(CallDeadline::left());  // starts it
  try {
    const Message& message = make_message();
    if (PyErr_CheckSignals() != 0) throw nb::python_error();
    const WithoutGil unlocked(takes_long(message.payload().size()));
    if (sink.send(message, CallDeadline::left())) return;
  } catch (const std::exception&) {
    if (!CallDeadline::passed() || !is_timeout()) throw;
  }
  raise_full();
}

/// Nothing at the end of the stream. Raises `queue.Empty` at the `CallDeadline`.
template <typename Source>
std::optional<Message> receive_or_raise(const Source& source) {
  {
    const WithoutGil unlocked(false);
    do {
      std::optional<Message> message = source.receive(CallDeadline::left());
      if (message || source.ended()) return message;
    } while (!CallDeadline::passed());
  }
  raise_empty();
}

/// The next object, or null at the end of the stream. If decoding it is interrupted, the message is
/// given back.
template <typename Source>
nb::object receive_object(const Source& source, Timeout timeout, Access access) {
  const CallDeadline deadline(timeout);
  std::optional<Message> message = receive_or_raise(source);
  if (!message) return {};
  try {
    return decode(*message, access);
  } catch (const std::exception&) {
    if (!is_interruption()) throw;
    detail::Redelivery::give_back(source, *std::move(message));
    if (!CallDeadline::passed() || !is_timeout()) throw;
  }
  raise_empty();
}

/// Gives a class `_put`, from `put(self, object, Timeout)`.
template <typename Self, typename Put>
void define_put(nb::class_<Self>& type, Put put) {
  using namespace nb::literals;
  type.def(
      "_put",
      [put](const Self& self, nb::handle object, bool block, std::optional<double> timeout) {
        put(self, object, to_timeout(block, timeout));
      },
      "obj"_a.none(), "block"_a, "timeout"_a.none());
}

/// Gives a class `_get` and iteration, from `take(self, Timeout)`, which is null at the end of the
/// stream, and `describe_end(self)`.
template <typename Self, typename Take, typename DescribeEnd>
void define_get(nb::class_<Self>& type, Take take, DescribeEnd describe_end) {
  using namespace nb::literals;
  const auto get = [=](const Self& self, bool block, std::optional<double> timeout) {
    nb::object object = take(self, to_timeout(block, timeout));
    if (!object.is_valid()) throw ClosedError(describe_end(self));
    return object;
  };
  type.def("_get", get, "block"_a, "timeout"_a.none())
      .def("__iter__", [](nb::handle self) { return nb::borrow(self); })
      .def("__next__", [take](const Self& self) {
        nb::object object = take(self, Timeout::max());
        if (!object.is_valid()) throw nb::stop_iteration();
        return object;
      });
}

}  // namespace tensorlease::python
