// SPDX-License-Identifier: Apache-2.0
#include "arrays/arrays.hpp"

#include <dlfcn.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>
#include <span>
#include <string>

#include "arrays/dlpack_abi.hpp"
#include "arrays/ndarrays.hpp"
#include "bindings/gil.hpp"

namespace tensorlease::python {

namespace {

struct KnownType {
  DType dtype;
  const char* format;  // in the buffer protocol, or null
};

constexpr std::array<KnownType, 27> known_types{{
    {float32, "f"},
    {int64, "l"},
    {uint8, "B"},
    {float64, "d"},
    {int32, "i"},
    {boolean, "?"},
    {float16, "e"},
    {int8, "b"},
    {int16, "h"},
    {uint16, "H"},
    {uint32, "I"},
    {uint64, "L"},
    {complex64, "Zf"},
    {complex128, "Zd"},
    {bfloat16, nullptr},
    {complex32, nullptr},
    {float8_e3m4, nullptr},
    {float8_e4m3, nullptr},
    {float8_e4m3b11fnuz, nullptr},
    {float8_e4m3fn, nullptr},
    {float8_e4m3fnuz, nullptr},
    {float8_e5m2, nullptr},
    {float8_e5m2fnuz, nullptr},
    {float8_e8m0fnu, nullptr},
    {float6_e2m3fn, nullptr},
    {float6_e3m2fn, nullptr},
    {float4_e2m1fn, nullptr},
}};
static_assert(sizeof(long) == sizeof(std::int64_t), "the formats 'l' and 'L' must be 64 bits");

const KnownType* find_type(DType dtype) noexcept {
  const auto* known = std::ranges::find(known_types, dtype, &KnownType::dtype);
  return known == known_types.end() ? nullptr : known;
}

std::optional<DType> dtype_of_format(std::string_view format) noexcept {
  constexpr char native_order = std::endian::native == std::endian::little ? '<' : '>';
  if (format.starts_with('@') || format.starts_with(native_order)) format.remove_prefix(1);
  if (format == "q") return int64;
  if (format == "Q") return uint64;
  for (const KnownType& known : known_types) {
    if (known.format != nullptr && format == known.format) return known.dtype;
  }
  return std::nullopt;
}

std::string printable(const nb::object& text) {
  const nb::object bytes =
      checked(PyUnicode_AsEncodedString(text.ptr(), "utf-8", "backslashreplace"));
  return PyBytes_AS_STRING(bytes.ptr());
}

// Null if there is no such attribute. Unlike `nb::hasattr`, this lets every other error through.
nb::object find_attribute(nb::handle object, const char* name) {
  if (PyObject* found = PyObject_GetAttrString(object.ptr(), name)) return nb::steal(found);
  if (PyErr_ExceptionMatches(PyExc_AttributeError) == 0) throw nb::python_error();
  PyErr_Clear();
  return {};
}

// A function of torch's stable C interface. Its tensor is the address of a pointer to `TensorImpl`.
using TorchGetter = std::int32_t (*)(void* const* tensor, std::int64_t* result);

TorchGetter find_torch_getter(const char* name) noexcept {
  void* library = dlopen("libtorch_cpu.so", RTLD_LAZY | RTLD_NOLOAD);
  return library == nullptr ? nullptr : reinterpret_cast<TorchGetter>(dlsym(library, name));
}

// Which word of a torch tensor's Python object points to its `TensorImpl`. Zero if none does.
std::size_t find_implementation_word(nb::handle tensor) {
  const auto implementation = nb::cast<std::uintptr_t>(tensor.attr("_cdata"));
  const std::span words(reinterpret_cast<const std::uintptr_t*>(tensor.ptr()),
                        Py_TYPE(tensor.ptr())->tp_basicsize / sizeof(std::uintptr_t));
  const auto found = std::ranges::find(words, implementation);
  return found == words.end() ? 0 : found - words.begin();
}

// What this module uses of torch. It is made once and kept for good.
struct Torch {
  Torch() {
    const nb::handle torch = callbacks::torch_module.get();
    tensor_type = torch.attr("Tensor");
    to_dlpack = torch.attr("to_dlpack");
    from_dlpack = torch.attr("from_dlpack");
    uint8 = torch.attr("uint8");
    int8 = torch.attr("int8");
    implementation_word = find_implementation_word(callbacks::sample_tensor());
    storage_size = find_torch_getter("aoti_torch_get_storage_size");
    storage_offset = find_torch_getter("aoti_torch_get_storage_offset");
    for (const char* name : {"is_conj", "is_neg", "has_names"}) {
      if (nb::hasattr(tensor_type, name)) oddities.push_back(tensor_type.attr(name));
    }
    if (const nb::object capsule = callbacks::exchange_api();
        PyCapsule_IsValid(capsule.ptr(), dl::Exchange::capsule_name) != 0) {
      exchange = static_cast<const dl::Exchange*>(
          PyCapsule_GetPointer(capsule.ptr(), dl::Exchange::capsule_name));
      while (exchange != nullptr && exchange->version.major != 1) exchange = exchange->older;
    }
  }

  nb::object tensor_type;
  nb::object to_dlpack;
  nb::object from_dlpack;
  nb::object uint8;
  nb::object int8;
  nb::object dtype = checked(PyUnicode_InternFromString("dtype"));
  nb::object requires_grad = checked(PyUnicode_InternFromString("requires_grad"));
  std::size_t implementation_word = 0;
  TorchGetter storage_size = nullptr;
  TorchGetter storage_offset = nullptr;
  std::vector<nb::object> oddities;  // methods that are true of a tensor which is not plain
  const dl::Exchange* exchange = nullptr;
};

const Torch* loaded_torch = nullptr;
PyObject* numpy_type = nullptr;

// No function-local static: an import lets go of the GIL, and its guard would then deadlock.
const Torch& torch() {
  if (loaded_torch == nullptr) loaded_torch = new Torch;
  return *loaded_torch;
}

bool is_imported(const char* module) noexcept {
  const PyObject* found = PyDict_GetItemString(PyImport_GetModuleDict(), module);
  return found != nullptr && found != Py_None;
}

Elements elements_of(const Tensor& tensor, bool read_only) {
  return {static_cast<std::byte*>(tensor.data()),
          tensor.dtype(),
          {tensor.shape().begin(), tensor.shape().end()},
          {tensor.strides().begin(), tensor.strides().end()},
          read_only,
          tensor.storage().on_device() ? std::optional(cuda::device_of(tensor)) : std::nullopt};
}

std::optional<Elements> elements_of(const dl::Tensor& view) {
  const std::optional<detail::ForeignView> known = detail::view_of(view, nullptr);
  if (!known) return std::nullopt;
  Elements elements{known->data,        known->dtype, {view.shape, view.shape + view.ndim},
                    DimList(view.ndim), false,        known->device};
  std::int64_t row_major = 1;
  for (int dim = view.ndim; dim-- > 0;) {
    elements.strides[dim] = view.strides == nullptr ? row_major : view.strides[dim];
    if (__builtin_mul_overflow(row_major, std::max<std::int64_t>(view.shape[dim], 1), &row_major)) {
      row_major = 0;  // so large a shape is refused when a tensor is made of it
    }
  }
  return elements;
}

std::optional<Elements> elements_of(const Py_buffer& view) {
  const std::optional<DType> dtype = dtype_of_format(view.format == nullptr ? "B" : view.format);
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

template <typename Managed>
const Managed* peek(nb::handle capsule) noexcept {
  if (PyCapsule_IsValid(capsule.ptr(), Managed::capsule_name) == 0) return nullptr;
  return static_cast<Managed*>(PyCapsule_GetPointer(capsule.ptr(), Managed::capsule_name));
}

// The capsule stays unconsumed, so it goes on owning the memory.
std::optional<Elements> elements_in_capsule(nb::handle capsule) {
  if (const auto* legacy = peek<dl::Legacy>(capsule)) {
    detail::check_dlpack(*legacy);
    return elements_of(legacy->dl_tensor);
  }
  const auto* versioned = peek<dl::Versioned>(capsule);
  if (versioned == nullptr || versioned->version.major != 1) {
    throw nb::buffer_error("__dlpack__ did not return an unused capsule of DLPack 0 or 1");
  }
  detail::check_dlpack(*versioned);
  std::optional<Elements> elements = elements_of(versioned->dl_tensor);
  if (elements) elements->read_only = (versioned->flags & dl::Versioned::read_only) != 0;
  return elements;
}

// Torch itself refuses to describe sparse, nested and quantized tensors.
std::optional<Elements> describe_torch(nb::handle tensor) {
  const Torch& api = torch();
  if (api.exchange != nullptr && api.exchange->describe != nullptr) {
    dl::Tensor view{};
    if (api.exchange->describe(tensor.ptr(), &view) == 0) return elements_of(view);
  } else if (PyObject* capsule = PyObject_CallOneArg(api.to_dlpack.ptr(), tensor.ptr())) {
    return elements_in_capsule(nb::steal(capsule));
  }
  // Neither call runs Python code, so this error is torch's own and no signal handler's.
  PyErr_Clear();
  return std::nullopt;
}

// Torch lets a storage shrink under its tensors. Asking for the Python object of the storage would
// double the cost of sending a small tensor.
bool fits_its_storage(nb::handle tensor, const Elements& elements) {
  const Torch& api = torch();
  std::int64_t size = 0;
  std::int64_t last = 0;
  void* const* handle = reinterpret_cast<void* const*>(tensor.ptr()) + api.implementation_word;
  if (api.implementation_word == 0 || api.storage_size == nullptr ||
      api.storage_offset == nullptr || api.storage_size(handle, &size) != 0 ||
      api.storage_offset(handle, &last) != 0) {
    return callbacks::fits_its_storage(tensor).is(Py_True);
  }
  for (std::size_t dim = 0; dim < elements.shape.size(); ++dim) {
    std::int64_t step = 0;
    if (__builtin_mul_overflow(elements.shape[dim] - 1, elements.strides[dim], &step) ||
        __builtin_add_overflow(last, step, &last)) {
      return false;
    }
  }
  return last < size / (elements.dtype.bits / 8);
}

std::optional<Elements> plain_torch_elements(nb::handle tensor) {
  const Torch& api = torch();
  if (checked(PyObject_GetAttr(tensor.ptr(), api.requires_grad.ptr())).is(Py_True)) {
    return std::nullopt;
  }
  for (const nb::object& oddity : api.oddities) {
    if (checked(PyObject_CallOneArg(oddity.ptr(), tensor.ptr())).is(Py_True)) return std::nullopt;
  }
  std::optional<Elements> elements = describe_torch(tensor);
  if (!elements || elements->dtype.bits < 8 || find_type(elements->dtype) == nullptr ||
      elements->shape.size() > Tensor::max_ndim ||
      (!elements->empty() && (elements->data == nullptr || !fits_its_storage(tensor, *elements)))) {
    return std::nullopt;
  }
  if (elements->device) {
    if (elements->empty()) return std::nullopt;
    elements->stream = stream_of(Library::torch, *elements->device);
  }
  // Torch describes its integers of 1 to 7 bits as bytes.
  if (elements->dtype == uint8 || elements->dtype == int8) {
    const nb::object dtype = checked(PyObject_GetAttr(tensor.ptr(), api.dtype.ptr()));
    if (!dtype.is(api.uint8) && !dtype.is(api.int8)) return std::nullopt;
  }
  return elements;
}

std::optional<Elements> plain_numpy_elements(nb::handle array) {
  std::optional<NdarrayElements> found = ndarray_elements(array);
  if (!found || found->is_bytes) return std::nullopt;
  return std::move(found->elements);
}

template <typename Managed>
nb::object wrap_in_capsule(Managed* managed) {
  // A consumer renames the capsule, and then calls the deleter itself.
  PyObject* capsule = PyCapsule_New(managed, Managed::capsule_name, [](PyObject* self) {
    if (const auto* unconsumed = peek<Managed>(self)) {
      unconsumed->deleter(const_cast<Managed*>(unconsumed));
    }
  });
  if (capsule == nullptr) managed->deleter(managed);
  return checked(capsule);
}

nb::object make_torch_tensor(Tensor tensor) {
  const Torch& api = torch();
  if (std::ranges::any_of(tensor.strides(), [](std::int64_t stride) { return stride < 0; })) {
    throw nb::value_error("torch has no negative strides; copy the tensor first");
  }
  if (tensor.storage().on_device()) {
    const cuda::Stream stream = stream_of(Library::torch, cuda::device_of(tensor));
    return api.from_dlpack(make_capsule(std::move(tensor), std::nullopt, stream));
  }
  // The C function does not say who owns the loan after a failure, so it gets only what it accepts.
  const KnownType* known = find_type(tensor.dtype());
  if (api.exchange == nullptr || known == nullptr ||
      (known->format == nullptr && known->dtype != bfloat16)) {
    return api.from_dlpack(make_capsule(std::move(tensor), std::nullopt, nullptr));
  }
  PyObject* result = nullptr;
  if (api.exchange->import_owned(to_dlpack<dl::Versioned>(std::move(tensor)), &result) != 0) {
    throw nb::python_error();
  }
  return nb::steal(result);
}

}  // namespace

std::string kind_of(nb::handle object) { return printable(nb::inst_name(object)); }

std::string repr_of(nb::handle object) { return printable(nb::repr(object)); }

std::optional<std::string_view> utf8(nb::handle text) {
  Py_ssize_t size = 0;
  if (const char* bytes = PyUnicode_AsUTF8AndSize(text.ptr(), &size)) {
    return std::string_view(bytes, size);
  }
  if (PyErr_ExceptionMatches(PyExc_UnicodeEncodeError) == 0) throw nb::python_error();
  PyErr_Clear();
  return std::nullopt;
}

const PyTensor& own_tensor(nb::handle tensor) {
  if (!nb::inst_ready(tensor)) {
    throw nb::type_error("this tensorlease.Tensor was never initialised; a Domain makes tensors");
  }
  return *nb::inst_ptr<PyTensor>(tensor);
}

nb::object owner_of_elements(nb::handle array) {
  if (library_of(array) != Library::torch) return nb::borrow(array);
  return array.attr("untyped_storage")();
}

bool Elements::empty() const noexcept { return std::ranges::find(shape, 0) != shape.end(); }

bool takes_long(const DimList& shape, DType dtype) noexcept {
  double bytes = dtype.element_bits() / 8.;
  for (const std::int64_t size : shape) bytes *= static_cast<double>(size);
  return takes_long(static_cast<std::size_t>(std::clamp(bytes, 0., 1e18)));
}

cuda::Stream stream_of(Library library, int device) {
  if (library != Library::torch) return nullptr;
  return static_cast<cuda::Stream>(PyLong_AsVoidPtr(callbacks::current_stream(device).ptr()));
}

std::optional<Library> library_of(nb::handle object) {
  const nb::handle type = object.type();
  if (loaded_torch != nullptr && type.is(loaded_torch->tensor_type)) return Library::torch;
  if (type.is(numpy_type)) return Library::numpy;
  static const nb::handle own_type = nb::type<PyTensor>();
  if (type.is(own_type)) return Library::tensorlease;

  const std::string_view name = Py_TYPE(object.ptr())->tp_name;
  // A class that Python code defines can take any name, but is always a heap type.
  if (numpy_type == nullptr && name == "numpy.ndarray" &&
      PyType_HasFeature(Py_TYPE(object.ptr()), Py_TPFLAGS_HEAPTYPE) == 0) {
    numpy_type = type.inc_ref().ptr();
    return Library::numpy;
  }
  if (loaded_torch == nullptr && name == "Tensor" && is_imported("torch") &&
      type.is(torch().tensor_type)) {
    return Library::torch;
  }
  return std::nullopt;
}

std::optional<Elements> plain_elements(nb::handle array, Library library) {
  if (library == Library::torch) return plain_torch_elements(array);
  if (library == Library::numpy) return plain_numpy_elements(array);
  const PyTensor& own = own_tensor(array);
  return elements_of(own.tensor(), own.read_only);
}

std::pair<Elements, nb::object> foreign_elements(nb::handle array) {
  if (const std::optional<Library> library = library_of(array)) {
    if (std::optional<Elements> plain = plain_elements(array, *library)) {
      return {*std::move(plain), nb::borrow(array)};
    }
  }
  std::optional<Elements> elements;
  nb::object owner;
  if (const nb::object export_dlpack = find_attribute(array, "__dlpack__");
      export_dlpack.is_valid()) {
    if (is_imported("torch") &&
        PyObject_TypeCheck(array.ptr(),
                           reinterpret_cast<PyTypeObject*>(torch().tensor_type.ptr())) != 0) {
      callbacks::check_exportable(array);
    }
    // Given no stream, a CUDA producer makes the default stream wait for its work.
    try {
      owner = export_dlpack(nb::arg("max_version") = nb::make_tuple(1, 1));
    } catch (const nb::python_error& error) {
      if (!error.matches(PyExc_TypeError)) throw;
      owner = export_dlpack();
    }
    elements = elements_in_capsule(owner);
    if (!elements) {
      throw nb::buffer_error(("this " + kind_of(array) + " is not in host or CUDA memory").c_str());
    }
  } else if (PyObject_CheckBuffer(array.ptr()) != 0) {
    owner = checked(PyMemoryView_FromObject(array.ptr()));
    elements = elements_of(*PyMemoryView_GET_BUFFER(owner.ptr()));
    if (!elements) {
      throw nb::buffer_error(("this " + kind_of(array) + " is not made of numbers").c_str());
    }
  } else {
    throw nb::type_error(
        ("expected an array with DLPack or the buffer protocol, not " + kind_of(array)).c_str());
  }
  return {*std::move(elements), std::move(owner)};
}

nb::object make_array(Tensor tensor, Library library, bool read_only) {
  if (library == Library::torch) return make_torch_tensor(std::move(tensor));
  nb::object own = nb::inst_alloc(nb::type<PyTensor>());
  new (nb::inst_ptr<PyTensor>(own)) PyTensor(std::move(tensor), read_only);
  nb::inst_mark_ready(own);
  if (library == Library::tensorlease) return own;
  // Given an object whose buffer is refused, numpy would make an array of that one object.
  return callbacks::numpy_asarray(checked(PyMemoryView_FromObject(own.ptr())));
}

nb::object make_capsule(Tensor tensor, std::optional<std::uint64_t> flags, cuda::Stream stream) {
  if (tensor.storage().on_device()) {
    // The first use opens the memory, and may have to ask its producer.
    const WithoutGil unlocked;
    cuda::use_on(tensor, stream);
  }
  if (!flags) return wrap_in_capsule(to_dlpack<dl::Legacy>(std::move(tensor), stream));
  auto* managed = to_dlpack<dl::Versioned>(std::move(tensor), stream);
  managed->flags = *flags;
  return wrap_in_capsule(managed);
}

nb::object make_pinned_capsule(Tensor tensor, const std::vector<int>& devices) {
  if (devices.empty()) throw InvalidArgument("pinning needs a device");
  void* address = nullptr;
  {
    // Registering memory for the first time takes milliseconds.
    const WithoutGil unlocked;
    for (const int device : devices) address = cuda::pin(tensor, device);
    cuda::hold_for_all_streams(tensor);
  }
  auto* managed = to_dlpack<dl::Legacy>(std::move(tensor));
  managed->dl_tensor.data = address;
  return wrap_in_capsule(managed);
}

std::pair<DType, Library> parse_dtype(nb::handle dtype) {
  // Asking numpy for a name takes microseconds. The keys are few, and are kept for good.
  static const nb::handle parsed = nb::dict().release();
  const nb::tuple key = nb::make_tuple(dtype.type(), dtype);
  // An argument of any other type may have no hash, and is not remembered.
  const bool may_be_dtype =
      PyUnicode_CheckExact(dtype.ptr()) || PyType_CheckExact(dtype.ptr()) ||
      std::string_view(Py_TYPE(dtype.ptr())->tp_name).starts_with("torch.") ||
      std::string_view(Py_TYPE(dtype.ptr())->tp_name).starts_with("numpy.dtype");
  nb::object entry;
  if (may_be_dtype) entry = nb::borrow(PyDict_GetItemWithError(parsed.ptr(), key.ptr()));
  if (PyErr_Occurred() != nullptr) throw nb::python_error();
  if (!entry.is_valid()) {
    const nb::object named = callbacks::parse_dtype(dtype);
    const std::string name(utf8(nb::object(named[0])).value_or(""));
    const auto* known = std::ranges::find(
        known_types, name, [](const KnownType& type) { return to_string(type.dtype); });
    if (known == known_types.end()) {
      throw nb::value_error(("unsupported dtype " + repr_of(dtype)).c_str());
    }
    entry = nb::int_((known - known_types.begin()) * 4 + nb::cast<int>(named[1]));
    if (may_be_dtype) parsed[key] = entry;
  }
  const long code = PyLong_AsLong(entry.ptr());
  return {known_types[code / 4].dtype, static_cast<Library>(code % 4)};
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
  const KnownType* known = find_type(tensor.dtype());
  if (known == nullptr || known->format == nullptr) {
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
  if (asks(PyBUF_FORMAT)) view->format = const_cast<char*>(known->format);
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
