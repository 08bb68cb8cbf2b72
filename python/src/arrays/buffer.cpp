// SPDX-License-Identifier: Apache-2.0
// The buffer protocol: reading another object's buffer, and offering that of a tensor.
#include "arrays/arrays.hpp"

namespace tensorlease::python {

std::optional<Elements> elements_of(const Py_buffer& view) {
  const std::optional<DType> dtype =
      dtype_of_buffer_format(view.format == nullptr ? "B" : view.format);
  if (!dtype || dtype->bits != view.itemsize * 8 || view.suboffsets != nullptr) return std::nullopt;
  Elements elements{static_cast<std::byte*>(view.buf),
                    *dtype,
                    {view.shape, view.shape + view.ndim},
                    {},
                    view.readonly != 0};
  for (int dim = 0; dim < view.ndim; ++dim) {
    if (view.strides[dim] % view.itemsize != 0) return std::nullopt;
    elements.strides.push_back(view.strides[dim] / view.itemsize);
  }
  return elements;
}

int get_buffer(PyObject* self, Py_buffer* view, int flags) noexcept {
  const auto refuse = [view](const std::string& why) {
    view->obj = nullptr;
    PyErr_SetString(PyExc_BufferError, why.c_str());
    return -1;
  };
  if (!nb::inst_ready(self)) return refuse("this tensorlease.Tensor was never initialised");
  const PyTensor& own = *nb::inst_ptr<PyTensor>(self);
  const Tensor& tensor = own.tensor();
  if (tensor.storage().on_device()) return refuse("the tensor is on a GPU; copy it to the host");
  const char* format = buffer_format_of(tensor.dtype());
  if (format == nullptr) {
    return refuse("the buffer protocol has no " + to_string(tensor.dtype()) + "; use DLPack");
  }
  if (own.read_only && (flags & PyBUF_WRITABLE) != 0) return refuse("the tensor is read-only");

  *view = {};
  try {
    view->buf = tensor.data();
    view->internal = view->strides = new Py_ssize_t[tensor.ndim()];
  } catch (const std::exception& error) {
    return refuse(error.what());
  }
  view->len = static_cast<Py_ssize_t>(tensor.nbytes());
  view->itemsize = tensor.dtype().bits / 8;
  view->readonly = own.read_only ? 1 : 0;
  view->ndim = static_cast<int>(tensor.ndim());
  view->shape = const_cast<Py_ssize_t*>(tensor.shape().data());
  for (int dim = 0; dim < view->ndim; ++dim) {
    view->strides[dim] = tensor.strides()[dim] * view->itemsize;
  }

  const auto asks = [flags](int flag) { return (flags & flag) == flag; };
  const char order = asks(PyBUF_C_CONTIGUOUS) || !asks(PyBUF_STRIDES) ? 'C'
                     : asks(PyBUF_F_CONTIGUOUS)                       ? 'F'
                     : asks(PyBUF_ANY_CONTIGUOUS)                     ? 'A'
                                                                      : '\0';
  if (order != '\0' && PyBuffer_IsContiguous(view, order) == 0) {
    release_buffer(self, view);
    return refuse("the tensor is not contiguous");
  }
  if (asks(PyBUF_FORMAT)) view->format = const_cast<char*>(format);
  if (!asks(PyBUF_STRIDES)) view->strides = nullptr;
  if (!asks(PyBUF_ND)) {
    view->ndim = 1;
    view->shape = nullptr;
  }
  view->obj = Py_NewRef(self);
  return 0;
}

void release_buffer(PyObject* /*self*/, Py_buffer* view) noexcept {
  delete[] static_cast<Py_ssize_t*>(view->internal);
}

}  // namespace tensorlease::python
