// SPDX-License-Identifier: Apache-2.0
// Reading and making torch tensors, without linking libtorch.
#include <dlfcn.h>

#include <span>

#include "arrays/capsules.hpp"
#include "arrays/small_batches.hpp"
#include "type_info.hpp"

namespace tensorlease::python {

namespace {

// A getter of torch's stable C interface. `tensor` is the address of a pointer to a `TensorImpl`.
using TorchGetter = std::int32_t (*)(void* const* tensor, std::int64_t* result);

TorchGetter find_torch_getter(const char* name) noexcept {
  void* library = dlopen("libtorch_cpu.so", RTLD_LAZY | RTLD_NOLOAD);
  return library == nullptr ? nullptr : reinterpret_cast<TorchGetter>(dlsym(library, name));
}

// Returns which word of a torch tensor's Python object points to its `TensorImpl`, or else zero.
std::size_t find_implementation_word(nb::handle tensor) {
  const auto implementation = nb::cast<std::uintptr_t>(tensor.attr("_cdata"));
  const std::span words(reinterpret_cast<const std::uintptr_t*>(tensor.ptr()),
                        basic_size(tensor.type()) / sizeof(std::uintptr_t));
  const auto found = std::ranges::find(words, implementation);
  return found == words.end() ? 0 : found - words.begin();
}

// Returns which word of a `TensorImpl` points to its `StorageImpl`, or else zero.
std::size_t find_storage_word(nb::handle tensor) {
  const auto storage = nb::cast<std::uintptr_t>(tensor.attr("untyped_storage")().attr("_cdata"));
  const std::span words(
      static_cast<const std::uintptr_t*>(PyLong_AsVoidPtr(tensor.attr("_cdata").ptr())), 8);
  const auto found = std::ranges::find(words, storage);
  return found == words.end() ? 0 : found - words.begin();
}

// Everything that this module uses of torch.
struct TorchApi {
  TorchApi() {
    for (const char* name : {"is_conj", "is_neg", "has_names"}) {
      if (nb::hasattr(tensor_type, name)) not_plain_checks.push_back(tensor_type.attr(name));
    }
    constexpr const char* exchange_name = "dlpack_exchange_api";
    const nb::object capsule = nb::getattr(tensor_type, "__dlpack_c_exchange_api__", nb::none());
    if (PyCapsule_IsValid(capsule.ptr(), exchange_name) != 0) {
      const auto* header = static_cast<const DLPackExchangeAPIHeader*>(
          PyCapsule_GetPointer(capsule.ptr(), exchange_name));
      while (header != nullptr && header->version.major != 1) header = header->prev_api;
      exchange = reinterpret_cast<const DLPackExchangeAPI*>(header);
    }
  }

  nb::handle module = callbacks::torch_module.get();
  nb::object tensor_type = module.attr("Tensor");
  nb::object to_dlpack = module.attr("to_dlpack");
  nb::object from_dlpack = module.attr("from_dlpack");
  nb::object uint8 = module.attr("uint8");
  nb::object int8 = module.attr("int8");
  nb::object dtype = checked(PyUnicode_InternFromString("dtype"));
  nb::object requires_grad = checked(PyUnicode_InternFromString("requires_grad"));
  std::size_t implementation_word = find_implementation_word(callbacks::sample_tensor());
  std::size_t storage_word = find_storage_word(callbacks::sample_tensor());
  TorchGetter storage_size = find_torch_getter("aoti_torch_get_storage_size");
  TorchGetter storage_offset = find_torch_getter("aoti_torch_get_storage_offset");
  // A tensor is not plain if one of these methods returns true.
  std::vector<nb::object> not_plain_checks;
  const DLPackExchangeAPI* exchange = nullptr;
};

// Returns nothing for sparse, nested and quantized tensors, which torch refuses to describe.
std::optional<Elements> describe_torch(nb::handle tensor) {
  const auto& api = load_once<TorchApi>();
  if (api.exchange != nullptr && api.exchange->dltensor_from_py_object_no_sync != nullptr) {
    DLTensor view{};
    if (api.exchange->dltensor_from_py_object_no_sync(tensor.ptr(), &view) == 0)
      return elements_of(view);
  } else if (PyObject* capsule = try_call(api.to_dlpack, tensor)) {
    std::optional<Elements> elements = elements_in_capsule(nb::steal(capsule));
    // Old versions of torch export a stride of 1 for each dimension of fewer than two elements.
    if (elements && std::ranges::any_of(elements->shape, [](auto size) { return size < 2; })) {
      const nb::object strides = tensor.attr("stride")();
      for (std::size_t dim = 0; dim < elements->strides.size(); ++dim) {
        elements->strides[dim] = nb::cast<std::int64_t>(strides[dim]);
      }
    }
    return elements;
  }
  // Neither call runs Python code, so the error comes from torch and not from a signal handler.
  PyErr_Clear();
  return std::nullopt;
}

// Torch lets a storage shrink under its tensors.
bool fits_its_storage(nb::handle tensor, const Elements& elements) {
  const auto [offset, size] = torch_storage_of(tensor, elements);
  std::int64_t last = offset / (elements.dtype.bits / 8);
  for (std::size_t dim = 0; dim < elements.shape.size(); ++dim) {
    std::int64_t step = 0;
    if (__builtin_mul_overflow(elements.shape[dim] - 1, elements.strides[dim], &step) ||
        __builtin_add_overflow(last, step, &last)) {
      return false;
    }
  }
  return last < size / (elements.dtype.bits / 8);
}

}  // namespace

nb::handle torch_tensor_type() { return load_once<TorchApi>().tensor_type; }

// This uses torch's C interface if it can, because asking for the storage's Python object would
// double the cost of sending a small tensor.
TorchStorage torch_storage_of(nb::handle tensor, const Elements& elements) {
  const auto& api = load_once<TorchApi>();
  std::int64_t size = 0;
  std::int64_t offset = 0;
  void* const* handle = reinterpret_cast<void* const*>(tensor.ptr()) + api.implementation_word;
  if (api.implementation_word == 0 || api.storage_size == nullptr ||
      api.storage_offset == nullptr || api.storage_size(handle, &size) != 0 ||
      api.storage_offset(handle, &offset) != 0) {
    size = nb::cast<std::int64_t>(owner_of_elements(tensor).attr("nbytes")());
    offset = nb::cast<std::int64_t>(tensor.attr("storage_offset")());
  }
  // An offset that overflows lies outside every storage.
  if (__builtin_mul_overflow(offset, elements.dtype.bits / 8, &offset)) offset = size;
  return {offset, size};
}

const void* storage_implementation_of(nb::handle tensor) {
  const auto& api = load_once<TorchApi>();
  if (api.implementation_word == 0 || api.storage_word == 0) {
    return PyLong_AsVoidPtr(owner_of_elements(tensor).attr("_cdata").ptr());
  }
  const auto* words = reinterpret_cast<void* const* const*>(tensor.ptr());
  return words[api.implementation_word][api.storage_word];
}

// `is_plain` in _torch/tensors.py defines a plain tensor, but a call into Python would slow every
// send. So this takes only the plain tensors that DLPack describes, and leaves all others to the
// pickler. tests/python/torch/test_compat.py checks that it takes none that is not plain.
std::optional<Elements> plain_torch_elements(nb::handle tensor) {
  const auto& api = load_once<TorchApi>();
  if (checked(PyObject_GetAttr(tensor.ptr(), api.requires_grad.ptr())).is(Py_True)) return {};
  for (const nb::object& check : api.not_plain_checks) {
    if (checked(try_call(check, tensor)).is(Py_True)) return std::nullopt;
  }
  std::optional<Elements> elements = describe_torch(tensor);
  if (!elements || elements->dtype.bits < 8 || !is_named(elements->dtype) ||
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

// This makes the checks of `plain_torch_elements`, less those that `model` has passed for it.
const std::byte* torch_data_if_like(nb::handle tensor, const Elements& model) {
  const auto& api = load_once<TorchApi>();
  if (api.exchange == nullptr || api.exchange->dltensor_from_py_object_no_sync == nullptr)
    return {};
  if (checked(PyObject_GetAttr(tensor.ptr(), api.requires_grad.ptr())).is(Py_True)) return {};
  // The first check is `is_conj`, which changes no real number.
  const std::size_t skipped = model.dtype.code == DType::Code::complex ? 0 : 1;
  for (const nb::object& check : std::span(api.not_plain_checks).subspan(skipped)) {
    if (checked(try_call(check, tensor)).is(Py_True)) return {};
  }
  if (model.dtype == uint8 || model.dtype == int8) {
    const nb::object dtype = checked(PyObject_GetAttr(tensor.ptr(), api.dtype.ptr()));
    if (!dtype.is(api.uint8) && !dtype.is(api.int8)) return {};
  }
  const std::optional<Elements> own = describe_torch(tensor);
  const bool is_like = own && !own->device && own->dtype == model.dtype &&
                       own->shape == model.shape && own->strides == model.strides;
  return is_like && own->data != nullptr && fits_its_storage(tensor, *own) ? own->data : nullptr;
}

nb::object make_torch_tensor(Tensor tensor) {
  const auto& api = load_once<TorchApi>();
  if (std::ranges::any_of(tensor.strides(), [](std::int64_t stride) { return stride < 0; })) {
    throw nb::value_error("torch has no negative strides; copy the tensor first");
  }
  const bool on_device = tensor.storage().on_device();
  const cuda::Stream stream =
      on_device ? stream_of(Library::torch, cuda::device_of(tensor)) : nullptr;
  // Old versions of torch have floats of one byte, but cannot import them.
  if (api.exchange == nullptr && tensor.dtype().element_bits() == 8 &&
      buffer_format_of(tensor.dtype()) == nullptr) {
    const nb::object dtype = api.module.attr(to_string(tensor.dtype()).c_str());
    const nb::object bytes = make_torch_tensor(
        {tensor.storage(), uint8, tensor.shape(), tensor.strides(), tensor.byte_offset()});
    return bytes.attr("view")(dtype).attr("detach")();
  }
  // The C function does not say who owns the DLPack tensor after a failure, so it is given only the
  // dtypes that it is known to accept.
  if (api.exchange == nullptr ||
      (buffer_format_of(tensor.dtype()) == nullptr && tensor.dtype() != bfloat16)) {
    return api.from_dlpack(make_capsule(std::move(tensor), std::nullopt, stream));
  }
  if (on_device) open_on(tensor, stream);
  void* result = nullptr;
  auto* managed = to_dlpack<DLManagedTensorVersioned>(std::move(tensor), stream);
  if (api.exchange->managed_tensor_to_py_object_no_sync(managed, &result) != 0) {
    throw nb::python_error();
  }
  return nb::steal(static_cast<PyObject*>(result));
}

}  // namespace tensorlease::python
