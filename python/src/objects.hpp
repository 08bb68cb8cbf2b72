// SPDX-License-Identifier: Apache-2.0
// Small helpers for Python's C API: references, errors and strings.
#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "callbacks.hpp"

namespace tensorlease::python {

/// Takes over a new reference from the C API. Throws the pending Python error if it is null.
inline nb::object checked(PyObject* result) {
  if (result == nullptr) throw nb::python_error();
  return nb::steal(result);
}

/// Raises `type(argument)` in Python, or `type()` if there is no argument.
[[noreturn]] inline void raise_error(nb::handle type, nb::handle argument = {}) {
  PyErr_SetObject(type.ptr(), argument.ptr());
  throw nb::python_error();
}

/// Returns an attribute, or null if there is none. Unlike `nb::getattr`, it throws any other error.
inline nb::object optional_attribute(nb::handle object, nb::handle name) {
  if (PyObject* found = PyObject_GetAttr(object.ptr(), name.ptr())) return nb::steal(found);
  if (PyErr_ExceptionMatches(PyExc_AttributeError) == 0) throw nb::python_error();
  PyErr_Clear();
  return {};
}

inline nb::object make_bytes(std::string_view bytes) {
  return checked(PyBytes_FromStringAndSize(bytes.data(), static_cast<Py_ssize_t>(bytes.size())));
}

/// Returns the UTF-8 of a `str`, which owns those bytes, or nothing if it has a lone surrogate.
inline std::optional<std::string_view> utf8(nb::handle text) {
  Py_ssize_t size = 0;
  if (const char* bytes = PyUnicode_AsUTF8AndSize(text.ptr(), &size)) {
    return std::string_view(bytes, size);
  }
  if (PyErr_ExceptionMatches(PyExc_UnicodeEncodeError) == 0) throw nb::python_error();
  PyErr_Clear();
  return std::nullopt;
}

/// Decodes a name, which may be any bytes. Invalid UTF-8 is escaped as in file names.
inline nb::object decode_name(std::string_view name) {
  return checked(
      PyUnicode_DecodeUTF8(name.data(), static_cast<Py_ssize_t>(name.size()), "surrogateescape"));
}

/// Encodes a `str` for the text of an error, with any lone surrogate escaped.
inline std::string printable(const nb::object& text) {
  const nb::object bytes =
      checked(PyUnicode_AsEncodedString(text.ptr(), "utf-8", "backslashreplace"));
  return PyBytes_AS_STRING(bytes.ptr());
}

inline std::string type_name_of(nb::handle object) { return printable(nb::inst_name(object)); }
inline std::string repr_of(nb::handle object) { return printable(nb::repr(object)); }

}  // namespace tensorlease::python
