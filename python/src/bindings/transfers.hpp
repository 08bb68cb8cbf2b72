// SPDX-License-Identifier: Apache-2.0
// Sending and receiving with the conventions of Python's queues, for every kind of channel.
#pragma once

#include <nanobind/stl/optional.h>

#include <vector>

#include "bindings/bindings.hpp"
#include "codec/codec.hpp"
#include "daemon_threads.hpp"
#include "gil.hpp"
#include "tensorlease/core/cleanup.hpp"
#include "tensorlease/ipc/redelivery.hpp"

namespace tensorlease::python {

using detail::CallDeadline;

/// Returns whether `error` says that a stopped member was in the way.
bool is_member_timeout(const std::exception& error);
/// Returns whether an `error` from decoding a message is a timeout or came from a signal handler.
/// The message itself is then not at fault.
bool is_interruption(const std::exception& error);

/// Calls `make_message` once and sends its result. Raises `queue.Full` if the call and the wait for
/// room together take longer than `timeout`.
template <typename Sink, typename MakeMessage>
void send_or_raise(const Sink& sink, Timeout timeout, MakeMessage make_message) {
  park_this_thread_at_exit();
  const CallDeadline deadline(timeout);
  static_cast<void>(CallDeadline::left());  // The first call of `left` starts the clock.
  try {
    const Message& message = make_message();
    if (PyErr_CheckSignals() != 0) throw nb::python_error();
    const WithoutGil unlocked(should_release_gil(message.payload().size()));
    if (sink.send(message, CallDeadline::left())) return;
  } catch (const std::exception& error) {
    if (!CallDeadline::passed() || !is_member_timeout(error)) throw;
  }
  raise_error(callbacks::queue_full.get());
}

/// Returns the next message, or nothing at the end of the stream. Raises `queue.Empty` when the
/// `CallDeadline` passes.
template <typename Source>
auto receive_or_raise(const Source& source) {
  {
    const WithoutGil unlocked(false);
    do {
      auto message = source.receive(CallDeadline::left());
      if (message || source.ended()) return message;
    } while (!CallDeadline::passed());
  }
  raise_error(callbacks::queue_empty.get());
}

/// Returns the next object, or null at the end of the stream. If decoding is interrupted, the
/// message is given back, and this process receives it again.
template <typename Source>
nb::object receive_object(const Source& source, Timeout timeout, Writability writability) {
  const CallDeadline deadline(timeout);
  std::optional<Message> message = receive_or_raise(source);
  if (!message) return {};
  try {
    return decode(*message, writability);
  } catch (const std::exception& error) {
    if (!is_interruption(error)) throw;
    detail::Redelivery::give_back(source, *std::move(message));
    if (!CallDeadline::passed() || !is_member_timeout(error)) throw;
  }
  raise_error(callbacks::queue_empty.get());
}

/// Returns the next object, and those that follow it without a wait, up to `limit` in all. Returns
/// null at the end of the stream. A later message that cannot be decoded ends the list, and is left
/// for the next call. After an interruption, all the messages are given back.
template <typename Source>
nb::object receive_objects(const Source& source, std::size_t limit, Timeout timeout,
                           Writability writability) {
  nb::list objects;
  std::vector<Message> taken;
  const CallDeadline deadline(timeout);
  std::optional<Message> message = receive_or_raise(source);
  if (!message) return {};
  try {
    while (message) {
      objects.append(decode(taken.emplace_back(*std::move(message)), writability));
      if (taken.size() == limit) break;
      message = may_wait([&] { return source.receive(Timeout{0}); });
    }
  } catch (const std::exception& error) {
    const bool is_interrupted = is_interruption(error);
    if (objects.size() == 0 && !is_interrupted) throw;
    // A signal handler can also raise from here on, so the messages go back unless they are
    // returned.
    std::size_t returned = 0;
    const detail::Finally give_back([&] {
      for (; taken.size() > returned; taken.pop_back()) {
        detail::Redelivery::give_back(source, std::move(taken.back()));
      }
    });
    if (!is_interrupted) callbacks::send_again_at_exit();
    const bool is_timeout = is_member_timeout(error);
    const bool is_undecodable = !is_interrupted && taken.size() > objects.size();
    if (!is_timeout && !is_undecodable) throw;
    returned = objects.size();
    if (returned == 0 && !CallDeadline::passed()) throw;
    if (returned == 0) raise_error(callbacks::queue_empty.get());
  }
  return objects;
}

/// Defines the sending side of a channel: `_put`, which calls `put(self, object, Timeout)`, and the
/// methods that go straight to the member `channel`.
template <auto channel, typename Self, typename Put>
void define_sending(PublicClass<Self>& type, Put put) {
  using namespace nb::literals;
  const auto send = [put](const Self& self, nb::handle object, bool block,
                          std::optional<double> timeout) {
    return put(self, object, block ? to_timeout(timeout) : Timeout{0});
  };
  type.def("_put", send, "obj"_a.none(), "block"_a, "timeout"_a.none())
      .def("close", [](const Self& self) { (self.*channel).close(); })
      .def("begin_sending", [](const Self& self) { (self.*channel).begin_sending(); })
      .def("finish_sending", [](const Self& self) { (self.*channel).finish_sending(); })
      .def_prop_ro("name", [](const Self& self) { return decode_name((self.*channel).name()); })
      .def_prop_ro("domain", [](const Self& self) { return self.domain; });
}

/// Defines the receiving side of a channel: `_get`, `_get_many` and iteration. `take(self,
/// Timeout)` and `take_many(self, limit, Timeout)` return null at the end of the stream, and
/// `describe_end(self)` is then the text of the `ClosedError`.
template <typename Self, typename Take, typename TakeMany, typename DescribeEnd>
void define_receiving(PublicClass<Self>& type, Take take, TakeMany take_many,
                      DescribeEnd describe_end) {
  using namespace nb::literals;
  const auto get = [=](const Self& self, bool block, std::optional<double> timeout) {
    nb::object object = take(self, block ? to_timeout(timeout) : Timeout{0});
    if (!object.is_valid()) throw ClosedError(describe_end(self));
    return object;
  };
  const auto get_many = [=](const Self& self, nb::handle number, bool block,
                            std::optional<double> timeout) {
    const std::size_t limit = parse_count(number, "the limit");
    if (limit == 0) throw InvalidArgument("the limit is 0, but must be at least 1");
    nb::object objects = take_many(self, limit, block ? to_timeout(timeout) : Timeout{0});
    if (!objects.is_valid()) throw ClosedError(describe_end(self));
    return objects;
  };
  type.def("_get", get, "block"_a, "timeout"_a.none())
      .def("_get_many", get_many, "limit"_a, "block"_a, "timeout"_a.none())
      .def("__iter__", [](nb::handle self) { return nb::borrow(self); })
      .def("__next__", [take](const Self& self) {
        nb::object object = take(self, Timeout::max());
        if (!object.is_valid()) throw nb::stop_iteration();
        return object;
      });
}

}  // namespace tensorlease::python
