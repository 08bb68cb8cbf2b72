// SPDX-License-Identifier: Apache-2.0
// The cache of interned names, and the search for a name among the imported modules.
#include "codec/names.hpp"

#include <array>

namespace tensorlease::python {

namespace {

constexpr std::size_t longest_cached_name = 100;

// The GIL guards this cache. Each name in it is ASCII, and has the cell that its hash chooses.
constinit std::array<PyObject*, 1024> cached_names{};

nb::object imported_module(nb::handle name) {
  static PyObject* const spec_name = intern_name("__spec__").release().ptr();
  PyObject* module = PyDict_GetItem(PyImport_GetModuleDict(), name.ptr());
  if (module == nullptr || module == Py_None) return {};
  // A script has no spec, and `PyImport_GetModule` would raise and clear an exception to learn so.
  if (PyModule_Check(module) && PyDict_GetItem(PyModule_GetDict(module), spec_name) == Py_None) {
    return nb::borrow(module);
  }
  // This waits if another thread is still importing the module.
  module = PyImport_GetModule(name.ptr());
  if (module == nullptr && PyErr_Occurred() != nullptr) throw nb::python_error();
  return nb::steal(module);
}

}  // namespace

nb::object intern_name(std::string_view name) {
  PyObject*& cell = cached_names[std::hash<std::string_view>{}(name) % cached_names.size()];
  if (cell != nullptr && name == std::string_view(static_cast<const char*>(PyUnicode_DATA(cell)),
                                                  PyUnicode_GET_LENGTH(cell))) {
    return nb::borrow(cell);
  }
  PyObject* text = decode_name(name).release().ptr();
  PyUnicode_InternInPlace(&text);
  if (PyUnicode_IS_ASCII(text) && name.size() <= longest_cached_name) {
    Py_XDECREF(std::exchange(cell, Py_NewRef(text)));
  }
  return nb::steal(text);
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
