// SPDX-License-Identifier: Apache-2.0
// Parsing names, counts and shapes.
#include "bindings/bindings.hpp"

namespace tensorlease::python {

std::string parse_name(nb::handle name) {
  PyObject* encoded = nullptr;
  if (PyUnicode_FSConverter(name.ptr(), &encoded) == 0) throw nb::python_error();
  const auto bytes = nb::steal<nb::bytes>(encoded);
  return {bytes.c_str(), bytes.size()};
}

std::size_t parse_count(nb::handle number, const char* what) {
  const Py_ssize_t value = PyNumber_AsSsize_t(number.ptr(), nullptr);
  if (value == -1 && PyErr_Occurred() != nullptr) throw nb::python_error();
  if (value < 0)
    throw InvalidArgument(std::string(what) + " is " + std::to_string(value) +
                          ", but cannot be negative");
  return value;
}

DimList parse_shape(nb::handle shape) {
  const auto to_size = [](nb::handle size) -> std::int64_t {
    const Py_ssize_t value = PyNumber_AsSsize_t(size.ptr(), PyExc_ValueError);
    if (value == -1 && PyErr_Occurred() != nullptr) throw nb::python_error();
    return value;
  };
  if (PySequence_Check(shape.ptr()) == 0) return {to_size(shape)};
  DimList sizes;
  for (const nb::handle size : shape) {
    // The sequence may be endless, so its length is checked while it is read.
    if (sizes.size() > 16 * Tensor::max_ndim) {
      throw InvalidArgument("the shape has over " + std::to_string(sizes.size() - 1) +
                            " dimensions, but the limit is " + std::to_string(Tensor::max_ndim));
    }
    sizes.push_back(to_size(size));
  }
  return sizes;
}

}  // namespace tensorlease::python
