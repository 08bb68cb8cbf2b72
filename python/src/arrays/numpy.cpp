// SPDX-License-Identifier: Apache-2.0
// The parts of numpy's binary interface that this module uses. Building needs no numpy headers.
#include "arrays/numpy.hpp"

#include <dlfcn.h>
#include <sys/mman.h>
#include <unistd.h>

#include <array>
#include <bit>
#include <cstring>
#include <functional>
#include <numeric>

#include "arrays/block_owner.hpp"
#include "copied_bytes.hpp"
#include "gil.hpp"
#include "type_info.hpp"

namespace tensorlease::python {

namespace {

// The leading fields of `PyArray_Descr`.
struct NumpyDtype {
  PyObject head;
  PyTypeObject* scalar_type;
  char kind;
  char code;
  char byte_order;
  char unused;
  int type_number;
};

// The leading fields of `PyArrayObject`.
struct NumpyArray {
  static constexpr unsigned is_row_major = 0x1;
  static constexpr unsigned is_column_major = 0x2;
  static constexpr unsigned owns_data = 0x4;
  static constexpr unsigned is_writable = 0x400;
  static constexpr unsigned warns_on_write = 0x80000000;

  PyObject head;
  std::byte* data;
  int ndim;
  const std::int64_t* shape;
  const std::int64_t* strides;
  PyObject* base;
  PyObject* dtype;
  unsigned flags;
};

// The entries of numpy's table of C functions that this file uses.
struct NumpyApi {
  template <typename Pointer>
  static Pointer entry(int index) {
    return reinterpret_cast<Pointer>(numpy_function_table()[index]);
  }

  PyTypeObject* array_type = entry<PyTypeObject*>(2);
  PyTypeObject* dtype_type = entry<PyTypeObject*>(3);
  PyObject* (*dtype_from_number)(int) = entry<decltype(dtype_from_number)>(45);
  // `new_array` steals the reference to `dtype`, and `set_base` that to `base`, even on failure.
  PyObject* (*new_array)(PyTypeObject*, PyObject* dtype, int ndim, const std::int64_t* shape,
                         const std::int64_t* strides, void* data, unsigned flags,
                         PyObject*) = entry<decltype(new_array)>(94);
  int (*set_base)(PyObject* array, PyObject* base) = entry<decltype(set_base)>(282);
  nb::object metadata = checked(PyUnicode_InternFromString("metadata"));
  nb::object names = checked(PyUnicode_InternFromString("names"));
  nb::object flags = checked(PyUnicode_InternFromString("flags"));
  nb::object itemsize = checked(PyUnicode_InternFromString("itemsize"));
  nb::object module = checked(PyUnicode_InternFromString("__module__"));
  nb::object ml_dtypes = checked(PyUnicode_InternFromString("ml_dtypes"));
};

// This function is public, but the stable ABI does not promise it.
const auto untrack_allocation = reinterpret_cast<int (*)(unsigned domain, std::uintptr_t data)>(
    dlsym(RTLD_DEFAULT, "PyTraceMalloc_Untrack"));

constexpr std::uint8_t uint8_type_number = 2;
// Under protocol 4, an unpickled array owns up to this many bytes. A larger one keeps the pickle's
// `bytes`.
constexpr std::size_t most_owned = 1000;

// These dtypes have consecutive type numbers, which messages contain. The package ml_dtypes does
// not pack its narrower floats, so they are not those of a tensor.
constexpr std::array ml_dtypes{bfloat16,           float8_e3m4,     float8_e4m3,
                               float8_e4m3b11fnuz, float8_e4m3fn,   float8_e4m3fnuz,
                               float8_e5m2,        float8_e5m2fnuz, float8_e8m0fnu};
constexpr std::uint8_t first_ml_type_number = 128;

// Returns our type number for a class of scalars, if it is one of `ml_dtypes`.
std::optional<std::uint8_t> ml_type_number_of_class(nb::handle type) {
  const auto& api = load_once<NumpyApi>();
  if (!type.attr(api.module).equal(api.ml_dtypes)) return std::nullopt;
  const nb::object name = checked(PyType_GetName(as_type(type)));
  const auto* found = std::ranges::find(ml_dtypes, utf8(name).value_or(""),
                                        [](DType dtype) { return to_string(dtype); });
  return found == ml_dtypes.end() ? std::nullopt : ml_type_number_of(*found);
}

// Returns the type number of a numpy dtype, or nothing if a tensor's dtype would lose something.
std::optional<std::uint8_t> tensor_type_number(nb::handle dtype) {
  const auto& api = load_once<NumpyApi>();
  const auto& fields = *reinterpret_cast<const NumpyDtype*>(dtype.ptr());
  std::optional<std::uint8_t> number;
  if (fields.type_number >= first_ml_type_number) {
    number = ml_type_number_of_class(fields.scalar_type);
  } else if (fields.type_number >= 0) {
    number = static_cast<std::uint8_t>(fields.type_number);
  }
  if (!number || !dtype_of_type_number(*number)) return std::nullopt;
  if (checked(api.dtype_from_number(fields.type_number)).is(dtype)) return number;
  constexpr char swapped = std::endian::native == std::endian::little ? '>' : '<';
  const bool is_plain = fields.byte_order != swapped && dtype.attr(api.metadata).is_none() &&
                        dtype.attr(api.names).is_none();
  return is_plain ? number : std::nullopt;
}

// Returns numpy's dtype for a valid type number, and imports ml_dtypes if that is needed.
nb::object numpy_dtype(std::uint8_t type_number) {
  const auto& api = load_once<NumpyApi>();
  if (type_number < first_ml_type_number) return checked(api.dtype_from_number(type_number));
  return callbacks::find_ml_dtype(
      decode_name(to_string(ml_dtypes.at(type_number - first_ml_type_number))));
}

// Returns the size of an item, or nothing if the items are or contain pointers.
std::optional<std::int64_t> size_of_plain_item(nb::handle dtype) {
  const auto& api = load_once<NumpyApi>();
  // The flags are NPY_ITEM_HASOBJECT, NPY_LIST_PICKLE and NPY_ITEM_IS_POINTER.
  if ((nb::cast<std::int64_t>(dtype.attr(api.flags)) & 7) != 0) return std::nullopt;
  return nb::cast<std::int64_t>(dtype.attr(api.itemsize));
}

nb::object new_ndarray(nb::object dtype, Dims shape, const std::int64_t* byte_strides, void* data,
                       nb::handle base, bool read_only) {
  const auto& api = load_once<NumpyApi>();
  nb::object array = checked(api.new_array(
      api.array_type, dtype.release().ptr(), static_cast<int>(shape.size()), shape.data(),
      byte_strides, data, read_only || data == nullptr ? 0 : NumpyArray::is_writable, nullptr));
  if (api.set_base(array.ptr(), base.inc_ref().ptr()) != 0) throw nb::python_error();
  return array;
}

Order order_of(const NumpyArray& fields) noexcept {
  if ((fields.flags & NumpyArray::is_row_major) != 0) return Order::row_major;
  return (fields.flags & NumpyArray::is_column_major) != 0 ? Order::column_major : Order::neither;
}

// From Python 3.14 the default protocol is 5, under which an unpickled array keeps a `bytearray`.
bool has_protocol_5() noexcept { return Py_Version >= 0x030e0000; }

char* contents_of(nb::handle bytes) noexcept {
  return has_protocol_5() ? PyByteArray_AsString(bytes.ptr()) : PyBytes_AsString(bytes.ptr());
}

// Returns a `bytes` or a `bytearray` with a copy of `source`. Faulting in small pages would take
// most of the time, so a large copy asks for huge pages, as numpy's own allocator does.
nb::object copy_to_bytes(std::string_view source) {
  constexpr std::size_t large = 4 << 20;
  const auto page = static_cast<std::size_t>(getpagesize());
  const auto make = has_protocol_5() ? PyByteArray_FromStringAndSize : PyBytes_FromStringAndSize;
  nb::object bytes = checked(make(nullptr, static_cast<Py_ssize_t>(source.size())));
  char* data = contents_of(bytes);
  const WithoutGil unlocked(should_release_gil(source.size()));
  if (source.size() >= large) {
    const std::size_t skipped = page - reinterpret_cast<std::uintptr_t>(data) % page;
    madvise(data + skipped, source.size() - skipped, MADV_HUGEPAGE);
  }
  std::memcpy(data, source.data(), source.size());
  return bytes;
}

// Makes a contiguous array with the dtype that unpickling gives. It owns its bytes if `data` is
// null.
nb::object new_unpickled(std::uint8_t type_number, Dims shape, Order order, void* data,
                         nb::handle base) {
  const auto& api = load_once<NumpyApi>();
  // A pickle does not tell `long long` from `long`, whose number is lower by two.
  const bool is_long_long = type_number == 9 || type_number == 10;
  nb::object dtype = numpy_dtype(is_long_long ? type_number - 2 : type_number);
  // Without data, any flag asks numpy for column-major order.
  const unsigned flags = (order == Order::column_major ? NumpyArray::is_column_major : 0) |
                         (data != nullptr ? NumpyArray::is_writable : 0);
  nb::object array =
      checked(api.new_array(api.array_type, dtype.release().ptr(), static_cast<int>(shape.size()),
                            shape.data(), nullptr, data, flags, nullptr));
  if (data != nullptr && api.set_base(array.ptr(), base.inc_ref().ptr()) != 0) {
    throw nb::python_error();
  }
  return array;
}

}  // namespace

void** numpy_function_table() {
  void** table =
      static_cast<void**>(PyCapsule_GetPointer(callbacks::numpy_api.get().ptr(), nullptr));
  if (table == nullptr) throw nb::python_error();
  constexpr unsigned newest_abi = 0x02000000;
  if (reinterpret_cast<unsigned (*)()>(table[0])() > newest_abi) {
    throw nb::import_error("this version of tensorlease knows numpy 1 and 2 only");
  }
  return table;
}

std::optional<DType> dtype_of_type_number(std::uint8_t type_number) noexcept {
  static constexpr std::array<std::optional<DType>, 16> by_number{
      boolean, int8,  uint8,  int16,   uint16,  int32,        uint32,    int64,
      uint64,  int64, uint64, float32, float64, std::nullopt, complex64, complex128};
  constexpr std::uint8_t float16_type_number = 23;
  if (type_number == float16_type_number) return float16;
  if (type_number < by_number.size()) return by_number[type_number];
  const int index = type_number - first_ml_type_number;
  if (index < 0 || index >= std::ssize(ml_dtypes)) return std::nullopt;
  return ml_dtypes[index];
}

std::optional<std::uint8_t> ml_type_number_of(DType dtype) noexcept {
  const auto* found = std::ranges::find(ml_dtypes, dtype);
  if (found == ml_dtypes.end()) return std::nullopt;
  return static_cast<std::uint8_t>(first_ml_type_number + (found - ml_dtypes.begin()));
}

std::optional<PlainArray> ndarray_elements(nb::handle array) {
  // Loading the table runs Python code, which might change the array after it was read.
  load_once<NumpyApi>();
  const auto& fields = *reinterpret_cast<const NumpyArray*>(array.ptr());
  const nb::object dtype = nb::borrow(fields.dtype);
  const std::optional<std::uint8_t> number = tensor_type_number(dtype);
  const std::optional<DType> typed = number ? dtype_of_type_number(*number) : std::nullopt;
  const std::optional<std::int64_t> item_size =
      typed ? std::optional<std::int64_t>(typed->bits / 8) : size_of_plain_item(dtype);
  if (!item_size) return std::nullopt;

  const unsigned access = fields.flags & (NumpyArray::is_writable | NumpyArray::warns_on_write);
  Elements elements{fields.data,
                    uint8,
                    {fields.shape, fields.shape + fields.ndim},
                    {fields.strides, fields.strides + fields.ndim},
                    access != NumpyArray::is_writable};
  if ((fields.flags & NumpyArray::is_row_major) != 0) {
    // Numpy leaves arbitrary strides in dimensions of size 1 and in empty arrays.
    std::int64_t stride = *item_size;
    for (int dim = fields.ndim; dim-- > 0;) {
      elements.strides[dim] = stride;
      stride *= std::max<std::int64_t>(elements.shape[dim], 1);
    }
  }
  const auto counts_items = [size = *item_size](std::int64_t stride) { return stride % size == 0; };
  if (number && typed && std::ranges::all_of(elements.strides, counts_items)) {
    elements.dtype = *typed;
    for (std::int64_t& stride : elements.strides) stride /= *item_size;
    return PlainArray{std::move(elements), *number, false, order_of(fields)};
  }
  if (elements.shape.size() == Tensor::max_ndim) return std::nullopt;
  elements.shape.push_back(*item_size);
  elements.strides.push_back(1);
  return PlainArray{std::move(elements), uint8_type_number, true};
}

nb::object make_ndarray(const Tensor& tensor, std::uint8_t type_number, nb::handle base,
                        bool read_only) {
  DimList strides(tensor.strides().begin(), tensor.strides().end());
  for (std::int64_t& stride : strides) stride *= tensor.dtype().bits / 8;
  return new_ndarray(numpy_dtype(type_number), tensor.shape(), strides.data(), tensor.data(), base,
                     read_only);
}

// Under protocol 5 an array stays read-only, the layout of one that is not contiguous depends on
// numpy's version, and the dtypes of ml_dtypes are still pickled as under protocol 4.
bool can_imitate_pickle(const PlainArray& source) noexcept {
  const Elements& elements = source.elements;
  if (source.is_bytes || elements.empty()) return false;
  return !has_protocol_5() || (source.order != Order::neither && !elements.read_only &&
                               source.type_number < first_ml_type_number);
}

nb::object copy_ndarray(std::string_view bytes, std::uint8_t type_number, Dims shape, Order order) {
  count_copied_bytes(bytes.size());
  if (has_protocol_5()) {
    // Unpickling reshapes a flat array over a memoryview, which keeps the bytearray from resizing.
    const nb::object copy = copy_to_bytes(bytes);
    const nb::object view = checked(PyMemoryView_FromObject(copy.ptr()));
    const std::array size{
        std::reduce(shape.begin(), shape.end(), std::int64_t{1}, std::multiplies{})};
    char* data = contents_of(copy);
    const nb::object flat = new_unpickled(type_number, size, Order::row_major, data, view);
    return new_unpickled(type_number, shape, order, data, flat);
  }
  if (bytes.size() > most_owned) {
    const nb::object base = copy_to_bytes(bytes);
    return new_unpickled(type_number, shape, order, contents_of(base), base);
  }
  nb::object array = new_unpickled(type_number, shape, order, nullptr, {});
  std::memcpy(reinterpret_cast<NumpyArray*>(array.ptr())->data, bytes.data(), bytes.size());
  return array;
}

nb::object adopt_ndarray(const Storage& storage, std::string_view bytes, std::uint8_t type_number,
                         Dims shape, Order order) {
  const nb::object base = own_as_private_block(storage, bytes);
  if (!base.is_valid()) return {};
  return new_unpickled(type_number, shape, order, const_cast<char*>(bytes.data()), base);
}

void disown_block(nb::handle array, detail::PrivateBlock& block) {
  if (PyObject_TypeCheck(array.ptr(), load_once<NumpyApi>().array_type) == 0) return;
  auto* owner = reinterpret_cast<NumpyArray*>(array.ptr());
  // Only an array that owns its data drops the objects that its items refer to.
  if (!size_of_plain_item(owner->dtype)) return;
  nb::object base = make_block_owner();
  // Another thread may be sending the same array.
  const nb::ft_object_guard guard(array);
  const bool owns_data = (owner->flags & NumpyArray::owns_data) != 0 && owner->base == nullptr;
  if (!owns_data || owner->data != block.data()) return;
  give_block(base, block);
  owner->base = base.release().ptr();
  owner->flags &= ~NumpyArray::owns_data;
  block.note_passive_owner();
  constexpr unsigned numpy_trace_domain = 389047;
  if (untrack_allocation != nullptr) {
    untrack_allocation(numpy_trace_domain, reinterpret_cast<std::uintptr_t>(owner->data));
  }
}

nb::object ndarray_from_bytes(nb::handle bytes, nb::handle dtype) {
  const auto& api = load_once<NumpyApi>();
  if (!Py_IS_TYPE(bytes.ptr(), api.array_type) ||
      !PyObject_TypeCheck(dtype.ptr(), api.dtype_type)) {
    throw nb::type_error("expected a numpy array and a numpy dtype");
  }
  const std::optional<std::int64_t> item_size = size_of_plain_item(dtype);
  const auto& fields = *reinterpret_cast<const NumpyArray*>(bytes.ptr());
  const int last = fields.ndim - 1;
  if (last < 0 || fields.base == nullptr || item_size != fields.shape[last] ||
      (fields.shape[last] > 1 && fields.strides[last] != 1)) {
    throw nb::value_error("the array's last dimension is not the bytes of one item of that dtype");
  }
  return new_ndarray(nb::borrow(dtype), {fields.shape, static_cast<std::size_t>(last)},
                     fields.strides, fields.data, fields.base,
                     (fields.flags & NumpyArray::is_writable) == 0);
}

}  // namespace tensorlease::python
