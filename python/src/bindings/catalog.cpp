// SPDX-License-Identifier: Apache-2.0
// The bindings of `Catalog`.
#include <nanobind/stl/optional.h>

#include "bindings/bindings.hpp"
#include "codec/codec.hpp"
#include "daemon_threads.hpp"
#include "gil.hpp"

namespace tensorlease::python {

namespace {

using namespace nb::literals;

nb::object to_python(const Catalog::Entry& entry) {
  return callbacks::catalog_entry_type(entry.version,
                                       decode(entry.message, Writability::read_only));
}

std::uint64_t publish(const PyCatalog& self, nb::handle name, nb::handle object) {
  const std::string key = parse_name(name);
  park_this_thread_at_exit();
  const Message message = encode(object, self.domain, Sharing::copy);
  const WithoutGil unlocked;
  return self.catalog.publish(key, message);
}

nb::object get(const PyCatalog& self, nb::handle name) {
  const std::string key = parse_name(name);
  if (const auto entry = may_wait([&] { return self.catalog.get(key); })) return to_python(*entry);
  raise_error(PyExc_KeyError, name);
}

nb::object wait(const PyCatalog& self, nb::handle name, nb::handle newer_than,
                std::optional<double> timeout) {
  const std::string key = parse_name(name);
  const std::uint64_t known = parse_count(newer_than, "the version");
  const detail::CallDeadline deadline(to_timeout(timeout));
  const std::optional<Catalog::Entry> entry =
      may_wait([&] { return self.catalog.wait(key, known, detail::CallDeadline::left()); });
  if (entry) return to_python(*entry);
  const nb::str text(known == 0 ? "nothing was published as {!r} within {} s"
                                : "catalog entry {0!r} got no version above {2} within {1} s");
  // Throwing C++'s `TimeoutError` would mark the error as caused by a stopped member.
  raise_error(callbacks::errors.get().attr("DeadlineError"),
              text.format(decode_name(key), timeout, known));
}

nb::list names(const PyCatalog& self) {
  nb::list all;
  for (const std::string& name : may_wait([&] { return self.catalog.names(); })) {
    all.append(decode_name(name));
  }
  return all;
}

bool remove(const PyCatalog& self, nb::handle name) {
  return without_gil([&, key = parse_name(name)] { return self.catalog.remove(key); });
}

std::uint64_t version(const PyCatalog& self, nb::handle name) {
  return may_wait([&, key = parse_name(name)] { return self.catalog.version(key); });
}

bool contains(const PyCatalog& self, nb::handle name) { return version(self, name) != 0; }

}  // namespace

void bind_catalog(nb::module_& module) {
  PublicClass<PyCatalog>(module, "Catalog")
      .def("_publish", publish, "name"_a, "obj"_a.none())
      .def("get", get, "name"_a)
      .def("wait", wait, "name"_a, "newer_than"_a = 0, "timeout"_a = nb::none())
      .def("version", version, "name"_a)
      .def("names", names)
      .def("_remove", remove, "name"_a)
      .def("__contains__", contains, "name"_a)
      .def_prop_ro("domain", [](const PyCatalog& self) { return self.domain; });
}

}  // namespace tensorlease::python
