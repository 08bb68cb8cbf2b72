// SPDX-License-Identifier: Apache-2.0
// Messages that are passed on without being decoded, for tensorlease.distributed.
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>

#include "bindings/bindings.hpp"
#include "bindings/transfers.hpp"
#include "codec/pieces.hpp"

namespace tensorlease::python {

namespace {

struct PyRaw {
  Message message;
};

template <typename Source>
std::optional<PyRaw> get(const Source& source, double timeout) {
  const CallDeadline deadline(to_timeout(timeout));
  std::optional<Message> message = receive_or_raise(source);
  return message ? std::optional(PyRaw{*std::move(message)}) : std::nullopt;
}

template <typename Sink>
void put(const PyRaw& self, const Sink& sink, double timeout) {
  send_or_raise(sink, to_timeout(timeout), [&]() -> const Message& { return self.message; });
}

std::optional<std::pair<std::uint64_t, PyRaw>> wait(const PyCatalog& from, nb::handle name,
                                                    std::uint64_t newer_than, double timeout) {
  const std::string key = parse_name(name);
  const Timeout patience = to_timeout(timeout);
  const WithoutGil unlocked;
  std::optional<Catalog::Entry> entry = from.catalog.wait(key, newer_than, patience);
  if (!entry) return std::nullopt;
  return std::pair(entry->version, PyRaw{std::move(entry->message)});
}

void publish(const PyRaw& self, const PyCatalog& to, nb::handle name) {
  const std::string key = parse_name(name);
  const WithoutGil unlocked;
  to.catalog.publish(key, self.message);
}

nb::tuple split_raw(const PyRaw& self, const Domain& domain) {
  Pieces pieces;
  {
    const WithoutGil unlocked;
    pieces = split(self.message, domain);
  }
  nb::list runs;
  for (Tensor& run : pieces.runs) runs.append(make_array(std::move(run), Library::tensorlease));
  return nb::make_tuple(nb::bytes(pieces.description.data(), pieces.description.size()), runs);
}

PyRaw assemble_raw(const nb::bytes& description, const nb::list& pieces, const Domain& domain) {
  std::vector<Tensor> runs;
  for (const nb::handle piece : pieces) runs.push_back(nb::cast<const PyTensor&>(piece).tensor());
  const std::string_view bytes(description.c_str(), description.size());
  return {may_wait([&] { return assemble(bytes, runs, domain); })};
}

}  // namespace

void bind_raw(nb::module_& module) {
  using Self = const PyRaw&;
  nb::class_<PyRaw>(module, "_Raw", nb::is_final())
      .def_static("get", [](const PyQueue& from, double wait) { return get(from.queue, wait); })
      .def_static("get", [](const PySubscription& from,
                            double wait) { return get(from.subscription, wait); })
      .def_static("wait", wait)
      .def_static("assemble", assemble_raw)
      .def("split", split_raw)
      .def("put", [](Self self, const PyQueue& to, double wait) { put(self, to.queue, wait); })
      .def("put", [](Self self, const PyTopic& to, double wait) { put(self, to.topic, wait); })
      .def("publish", publish);
  module.def("_device_count", cuda::device_count);
}

}  // namespace tensorlease::python
