// SPDX-License-Identifier: Apache-2.0
// Small helpers for Python's C API: references, errors, containers and strings.
//
// The module uses only the limited API of Python 3.12, and does not rely on the GIL. So it never
// borrows an item from a container that another thread may change.
#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <utility>

#include "callbacks.hpp"

namespace tensorlease::python {

#ifdef Py_GIL_DISABLED
inline constexpr bool is_free_threaded = true;
#else
inline constexpr bool is_free_threaded = false;
#endif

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

/// Returns `function(argument)`, or null with Python's error set.
inline PyObject* try_call(nb::handle function, nb::handle argument) noexcept {
  PyObject* only = argument.ptr();
  return PyObject_Vectorcall(function.ptr(), &only, 1, nullptr);
}

/// Returns the value that a dict has under a key, or null if it has none.
inline nb::object dict_item(nb::handle dict, nb::handle key) {
#ifdef Py_GIL_DISABLED
  PyObject* found = nullptr;
  PyDict_GetItemRef(dict.ptr(), key.ptr(), &found);
  nb::object value = nb::steal(found);
#else
  nb::object value = nb::borrow(PyDict_GetItemWithError(dict.ptr(), key.ptr()));
#endif
  if (!value.is_valid() && PyErr_Occurred() != nullptr) throw nb::python_error();
  return value;
}

/// Returns an item of a list, or null if the list is now too short for that.
inline nb::object list_item(nb::handle list, Py_ssize_t index) noexcept {
  const nb::ft_object_guard guard(list);
  if (index >= Py_SIZE(list.ptr())) return {};
  return nb::borrow(PyList_GetItem(list.ptr(), index));
}

/// Steps through the items of a dict, which may change between two steps.
class DictItems {
 public:
  explicit DictItems(nb::handle dict) noexcept : dict_(dict) {}

  /// Returns the next key and its value, or nothing at the end.
  std::optional<std::pair<nb::object, nb::object>> next() noexcept {
    const nb::ft_object_guard guard(dict_);
    PyObject* key = nullptr;
    PyObject* value = nullptr;
    if (PyDict_Next(dict_.ptr(), &position_, &key, &value) == 0) return std::nullopt;
    return std::pair(nb::borrow(key), nb::borrow(value));
  }

 private:
  nb::handle dict_;
  Py_ssize_t position_ = 0;
};

/// Returns the contents of a `bytes`, which owns them.
inline std::string_view bytes_view(nb::handle bytes) noexcept {
  return {PyBytes_AsString(bytes.ptr()), static_cast<std::size_t>(Py_SIZE(bytes.ptr()))};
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
  return PyBytes_AsString(bytes.ptr());
}

inline std::string type_name_of(nb::handle object) { return printable(nb::inst_name(object)); }
inline std::string repr_of(nb::handle object) { return printable(nb::repr(object)); }

}  // namespace tensorlease::python
