// SPDX-License-Identifier: Apache-2.0
// The cache of interned names, and the search for a name among the imported modules.
#include "codec/names.hpp"

#include <array>
#include <atomic>

namespace tensorlease::python {

namespace {

constexpr std::size_t longest_cached_name = 100;

// Each name in this cache has the cell that its hash chooses. Without a GIL an interned name is
// immortal, so a thread can go on reading a name that another has just replaced.
constinit std::array<std::atomic<PyObject*>, 1024> cached_names{};

struct Names {
  nb::object spec = intern_name("__spec__");
};

nb::object imported_module(nb::handle name) {
  const nb::handle spec_name = load_once<Names>().spec;
  nb::object found = dict_item(PyImport_GetModuleDict(), name);
  if (!found.is_valid() || found.is_none()) return {};
  // A script has no spec, and `PyImport_GetModule` would raise and clear an exception to learn so.
  if (PyModule_Check(found.ptr()) &&
      dict_item(PyModule_GetDict(found.ptr()), spec_name).is_none()) {
    return found;
  }
  // This waits if another thread is still importing the module.
  PyObject* module = PyImport_GetModule(name.ptr());
  if (module == nullptr && PyErr_Occurred() != nullptr) throw nb::python_error();
  return nb::steal(module);
}

}  // namespace

nb::object intern_name(std::string_view name) {
  auto& cell = cached_names[std::hash<std::string_view>{}(name) % cached_names.size()];
  if (PyObject* cached = cell.load(); cached != nullptr && utf8(cached) == name) {
    return nb::borrow(cached);
  }
  PyObject* text = decode_name(name).release().ptr();
  PyUnicode_InternInPlace(&text);
  nb::object interned = nb::steal(text);
  if (name.size() <= longest_cached_name && utf8(interned))
    Py_XDECREF(cell.exchange(Py_NewRef(text)));
  return interned;
}

nb::object find_imported(nb::handle module_name, std::string_view qualified_name) {
  nb::object found = imported_module(module_name);
  while (found.is_valid()) {
    const std::size_t dot = qualified_name.find('.');
    const std::string_view part = qualified_name.substr(0, dot);
    if (part == "<locals>") return {};
    found = optional_attribute(found, intern_name(part));
    if (dot == std::string_view::npos) break;
    qualified_name.remove_prefix(dot + 1);
  }
  return found;
}

}  // namespace tensorlease::python
