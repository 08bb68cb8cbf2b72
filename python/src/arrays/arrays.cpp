// SPDX-License-Identifier: Apache-2.0
// The operations on the arrays of any library, which choose the code for that library.
#include <atomic>

#include "arrays/capsules.hpp"
#include "arrays/numpy.hpp"
#include "gil.hpp"
#include "tensorlease/ipc/private_block.hpp"
#include "type_info.hpp"

namespace tensorlease::python {

namespace {

// Each of these types is null until `library_of` first meets a class of that name.
constinit std::atomic<PyObject*> torch_type = nullptr;
constinit std::atomic<PyObject*> numpy_type = nullptr;

struct OwnType {
  nb::handle type = nb::type<PyTensor>();
};

bool may_be_torch_type(nb::handle type) {
  if (has_flag(type, Py_TPFLAGS_IMMUTABLETYPE)) return false;
  return utf8(checked(PyType_GetName(as_type(type)))) == "Tensor";
}

bool is_imported(const char* module) noexcept {
  const PyObject* found = PyDict_GetItemString(PyImport_GetModuleDict(), module);
  return found != nullptr && found != Py_None;
}

// Returns the object whose memory `view` shows, or None if that is not known.
nb::object base_of(nb::handle view) {
  if (PyMemoryView_Check(view.ptr()) != 0) return view.attr("obj");
  if (is_any_torch_tensor(view)) {
    const void* storage = storage_implementation_of(view);
    return storage == nullptr ? nb::none() : ndarray_under(storage);
  }
  return nb::getattr(view, "base", nb::none());
}

nb::object last_base_of(nb::handle view) {
  // A chain of bases is short, but a class may define `base` as it likes.
  constexpr int longest_chain = 32;
  nb::object last = nb::borrow(view);
  for (int step = 0; step < longest_chain; ++step) {
    nb::object base = base_of(last);
    if (base.is_none()) break;
    last = std::move(base);
  }
  return last;
}

}  // namespace

bool is_any_torch_tensor(nb::handle object) {
  if (!is_imported("torch")) return false;
  return PyObject_TypeCheck(object.ptr(), as_type(torch_tensor_type())) != 0;
}

const PyTensor& as_py_tensor(nb::handle tensor) {
  if (!nb::inst_ready(tensor)) {
    throw nb::type_error("this tensorlease.Tensor was never initialised; a Domain makes tensors");
  }
  return *nb::inst_ptr<PyTensor>(tensor);
}

Tensor find_shared(nb::handle array, const Elements& elements) {
  if (const auto block = detail::PrivateBlock::find(elements.data)) {
    if (block->needs_passive_owner()) disown_block(last_base_of(array), *block);
    block->share();
  }
  return elements.view().find_lent();
}

nb::object owner_of_elements(nb::handle array) {
  if (library_of(array) != Library::torch) return nb::borrow(array);
  return array.attr("untyped_storage")();
}

double bytes_of_elements(const DimList& shape, DType dtype) noexcept {
  double bytes = dtype.element_bits() / 8.;
  for (const std::int64_t size : shape) bytes *= static_cast<double>(size);
  return bytes;
}

bool should_release_gil(const DimList& shape, DType dtype) noexcept {
  const double bytes = bytes_of_elements(shape, dtype);
  return should_release_gil(static_cast<std::size_t>(std::clamp(bytes, 0., 1e18)));
}

bool share_the_gpu_with_torch() {
  static constinit std::atomic<bool> is_sharing = false;
  if (!is_sharing && is_imported("torch")) {
    callbacks::share_the_gpu();
    is_sharing = true;
  }
  return is_sharing;
}

cuda::Stream stream_of(Library library, int device) {
  share_the_gpu_with_torch();
  if (library != Library::torch) return nullptr;
  return static_cast<cuda::Stream>(PyLong_AsVoidPtr(callbacks::current_stream(device).ptr()));
}

std::optional<Library> library_of(nb::handle object) {
  const nb::handle type = object.type();
  // Another thread may set these meanwhile, so each is read only once.
  const nb::handle known_torch = torch_type.load();
  const nb::handle known_numpy = numpy_type.load();
  if (type.is(known_torch)) return Library::torch;
  if (type.is(known_numpy)) return Library::numpy;
  if (type.is(load_once<OwnType>().type)) return Library::tensorlease;

  if (!known_numpy.is_valid() && immutable_type_name(type) == "numpy.ndarray") {
    numpy_type = type.inc_ref().ptr();
    return Library::numpy;
  }
  if (!known_torch.is_valid() && may_be_torch_type(type) && is_imported("torch")) {
    torch_type = torch_tensor_type().ptr();
    if (type.is(torch_tensor_type())) return Library::torch;
  }
  return std::nullopt;
}

std::optional<PlainArray> plain_elements(nb::handle array, Library library) {
  if (library == Library::numpy) return ndarray_elements(array);
  if (library == Library::torch) {
    std::optional<Elements> elements = plain_torch_elements(array);
    if (!elements) return std::nullopt;
    return PlainArray{*std::move(elements)};
  }
  const PyTensor& own = as_py_tensor(array);
  const Tensor& tensor = own.tensor();
  return PlainArray{
      {static_cast<std::byte*>(tensor.data()),
       tensor.dtype(),
       {tensor.shape().begin(), tensor.shape().end()},
       {tensor.strides().begin(), tensor.strides().end()},
       own.read_only,
       tensor.storage().on_device() ? std::optional(cuda::device_of(tensor)) : std::nullopt}};
}

std::pair<Elements, nb::object> foreign_elements(nb::handle array) {
  if (const std::optional<Library> library = library_of(array)) {
    if (auto plain = plain_elements(array, *library); plain && !plain->is_bytes) {
      return {std::move(plain->elements), nb::borrow(array)};
    }
  }
  std::optional<Elements> elements;
  nb::object owner;
  if (const nb::object export_dlpack = optional_attribute(array, nb::str("__dlpack__"));
      export_dlpack.is_valid()) {
    if (is_any_torch_tensor(array)) callbacks::check_exportable(array);
    // Given no stream, a CUDA producer makes the default stream wait for its work.
    try {
      owner = export_dlpack(nb::arg("max_version") = nb::make_tuple(1, 1));
    } catch (const nb::python_error& error) {
      if (!error.matches(PyExc_TypeError)) throw;
      owner = export_dlpack();
    }
    elements = elements_in_capsule(owner);
    if (!elements) {
      throw nb::buffer_error(
          ("this " + type_name_of(array) + " is not in host or CUDA memory").c_str());
    }
  } else if (PyObject_CheckBuffer(array.ptr()) != 0) {
    owner = checked(PyMemoryView_FromObject(array.ptr()));
    Py_buffer view;
    if (PyObject_GetBuffer(owner.ptr(), &view, PyBUF_FULL_RO) != 0) throw nb::python_error();
    const std::unique_ptr<Py_buffer, void (*)(Py_buffer*)> release(&view, PyBuffer_Release);
    elements = elements_of(view);
    if (!elements) {
      throw nb::buffer_error(("this " + type_name_of(array) + " is not made of numbers").c_str());
    }
  } else {
    nb::raise_type_error("expected an array with DLPack or the buffer protocol, not %s",
                         type_name_of(array).c_str());
  }
  return {*std::move(elements), std::move(owner)};
}

nb::object make_array(Tensor tensor, Library library, bool read_only) {
  if (library == Library::torch) return make_torch_tensor(std::move(tensor));
  nb::object own = nb::inst_alloc(nb::type<PyTensor>());
  new (nb::inst_ptr<PyTensor>(own)) PyTensor(std::move(tensor), read_only);
  nb::inst_mark_ready(own);
  if (library == Library::tensorlease) return own;
  const Tensor& held = as_py_tensor(own).tensor();
  if (const auto number = ml_type_number_of(held.dtype()); number && !held.storage().on_device()) {
    return make_ndarray(held, *number, own, read_only);
  }
  // The memoryview raises if the tensor has no buffer. Numpy would make an array of one object.
  return callbacks::numpy_asarray(checked(PyMemoryView_FromObject(own.ptr())));
}

}  // namespace tensorlease::python
