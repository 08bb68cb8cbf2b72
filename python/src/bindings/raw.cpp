// SPDX-License-Identifier: Apache-2.0
// The class `_RawMessage`: a message that `tensorlease.distributed` passes on without decoding it.
#include <nanobind/stl/pair.h>

#include "bindings/relay_gpu.hpp"
#include "bindings/transfers.hpp"
#include "tensorlease/ipc/segments.hpp"

namespace tensorlease::python {

namespace {

struct PyRawMessage {
  Message message;
  // The GPU work on this many of the first tensors is known to be done.
  std::size_t finished = 0;
};

template <typename Source>
std::optional<PyRawMessage> get(const Source& source, double timeout) {
  const CallDeadline deadline(to_timeout(timeout));
  std::optional<Message> message = receive_or_raise(source);
  return message ? std::optional(PyRawMessage{*std::move(message)}) : std::nullopt;
}

template <typename Sink>
void put(const PyRawMessage& self, const Sink& sink, double timeout) {
  send_or_raise(sink, to_timeout(timeout), [&]() -> const Message& { return self.message; });
}

std::optional<std::pair<std::uint64_t, PyRawMessage>> wait(const PyCatalog& from, nb::handle name,
                                                           std::uint64_t newer_than,
                                                           double timeout) {
  const std::string key = parse_name(name);
  const Timeout limit = to_timeout(timeout);
  const WithoutGil unlocked;
  std::optional<Catalog::Entry> entry = from.catalog.wait(key, newer_than, limit);
  if (!entry) return std::nullopt;
  return std::pair(entry->version, PyRawMessage{std::move(entry->message)});
}

void publish(const PyRawMessage& self, const PyCatalog& to, nb::handle name) {
  without_gil([&, key = parse_name(name)] { to.catalog.publish(key, self.message); });
}

bool wait_for_gpu(PyRawMessage& self, double timeout) {
  const Timeout limit = to_timeout(timeout);
  const auto start = std::chrono::steady_clock::now();
  for (; self.finished < self.message.size(); ++self.finished) {
    const Tensor& tensor = self.message.begin()[self.finished].tensor;
    if (!tensor.storage().on_device() || tensor.numel() == 0) continue;
    const Timeout left = std::max(limit - (std::chrono::steady_clock::now() - start), Timeout{});
    if (!without_gil([&] { return cuda::wait(tensor, left); })) return false;
  }
  return true;
}

nb::tuple split(const PyRawMessage& self, const Domain& domain) {
  auto [description, segments] = without_gil(
      [&] { return detail::split_message(self.message, domain, compact_on_relay_stream); });
  nb::list rows;
  for (Tensor& row : segments) rows.append(make_array(std::move(row), Library::tensorlease));
  return nb::make_tuple(make_bytes(description), rows);
}

PyRawMessage assemble(const nb::bytes& description, const nb::list& rows, const Domain& domain) {
  std::vector<Tensor> segments;
  for (const nb::handle row : rows) segments.push_back(nb::cast<const PyTensor&>(row).tensor());
  const std::string_view bytes(description.c_str(), description.size());
  return {may_wait([&] { return detail::assemble_message(bytes, segments, domain); })};
}

}  // namespace

void bind_raw(nb::module_& module) {
  using Self = const PyRawMessage&;
  nb::class_<PyRawMessage>(module, "_RawMessage", nb::is_final())
      .def_static("get", [](const PyQueue& from, double wait) { return get(from.queue, wait); })
      .def_static("get", [](const PySubscription& from,
                            double wait) { return get(from.subscription, wait); })
      .def_static("wait", wait)
      .def_static("assemble", assemble)
      .def("wait_for_gpu", wait_for_gpu)
      .def("split", split)
      .def_prop_ro("flags", [](Self self) { return flags_of(self.message); })
      .def("put", [](Self self, const PyQueue& to, double wait) { put(self, to.queue, wait); })
      .def("put", [](Self self, const PyTopic& to, double wait) { put(self, to.topic, wait); })
      .def("publish", publish);
  module.def("_device_count", cuda::device_count);
  bind_relay_gpu(module);
}

}  // namespace tensorlease::python
