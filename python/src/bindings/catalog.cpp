// SPDX-License-Identifier: Apache-2.0
#include <nanobind/stl/optional.h>

#include "bindings/bindings.hpp"
#include "bindings/daemon_threads.hpp"
#include "bindings/gil.hpp"
#include "codec/codec.hpp"

namespace tensorlease::python {

namespace {

using namespace nb::literals;

nb::object convert(const Catalog::Entry& entry) {
  return callbacks::catalog_entry_type(entry.version, decode(entry.message, Access::read_only));
}

std::uint64_t publish(const PyCatalog& self, nb::handle name, nb::handle object) {
  const std::string key = name_of(name);
  park_this_thread_at_exit();
  const Message message = encode(object, self.domain, Sharing::copy);
  const WithoutGil unlocked;
  return self.catalog.publish(key, message);
}

nb::object get(const PyCatalog& self, nb::handle name) {
  const std::string key = name_of(name);
  if (const auto entry = may_wait([&] { return self.catalog.get(key); })) return convert(*entry);
  PyErr_SetObject(PyExc_KeyError, name.ptr());
  throw nb::python_error();
}

nb::object wait(const PyCatalog& self, nb::handle name, nb::handle newer_than,
                std::optional<double> timeout) {
  const std::string key = name_of(name);
  const std::uint64_t known = to_count(newer_than, "the version");
  const detail::CallDeadline deadline(to_timeout(timeout));
  const std::optional<Catalog::Entry> entry =
      may_wait([&] { return self.catalog.wait(key, known, detail::CallDeadline::left()); });
  if (entry) return convert(*entry);
  const nb::str text(known == 0 ? "nothing was published as {!r} within {} s"
                                : "catalog entry {0!r} got no version above {2} within {1} s");
  // A `TimeoutError` of C++ would say that a member was in the way.
  PyErr_SetObject(callbacks::errors.get().attr("DeadlineError").ptr(),
                  text.format(decode_name(key), timeout, known).ptr());
  throw nb::python_error();
}

nb::list names(const PyCatalog& self) {
  nb::list all;
  for (const std::string& name : may_wait([&] { return self.catalog.names(); })) {
    all.append(decode_name(name));
  }
  return all;
}

bool remove(const PyCatalog& self, nb::handle name) {
  const std::string key = name_of(name);
  const WithoutGil unlocked;
  return self.catalog.remove(key);
}

std::uint64_t version(const PyCatalog& self, nb::handle name) {
  return may_wait([&, key = name_of(name)] { return self.catalog.version(key); });
}

}  // namespace

void bind_catalog(nb::module_& module) {
  using Self = const PyCatalog&;
  nb::class_<PyCatalog>(module, "Catalog", nb::is_final())
      .def("_publish", publish, "name"_a, "obj"_a.none())
      .def("get", get, "name"_a)
      .def("wait", wait, "name"_a, "newer_than"_a = 0, "timeout"_a = nb::none())
      .def("version", version, "name"_a)
      .def("names", names)
      .def("_remove", remove, "name"_a)
      .def(
          "__contains__", [](Self self, nb::handle name) { return version(self, name) != 0; },
          "name"_a)
      .def_prop_ro("domain", [](Self self) { return self.domain; });
}

}  // namespace tensorlease::python
