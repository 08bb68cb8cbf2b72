// SPDX-License-Identifier: Apache-2.0
// The bindings of `Tensor`, and the functions that find the shared memory under an array.
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>

#include <array>
#include <atomic>

#include "arrays/capsules.hpp"
#include "bindings/bindings.hpp"
#include "gil.hpp"

namespace tensorlease::python {

namespace {

using namespace nb::literals;
using IntPair = std::pair<int, int>;

nb::tuple to_tuple(Dims values) {
  nb::list list;
  for (const std::int64_t value : values) list.append(value);
  return nb::tuple(list);
}

IntPair dlpack_device(const PyTensor& self) {
  if (!self.tensor().storage().on_device()) return {kDLCPU, 0};
  return {kDLCUDA, cuda::device_of(self.tensor())};
}

std::string device_name(const PyTensor& self) {
  const auto [kind, number] = dlpack_device(self);
  return kind == kDLCPU ? "cpu" : "cuda:" + std::to_string(number);
}

// None and 1 mean the default stream. So does -1, with which a consumer asks for no ordering.
cuda::Stream parse_stream(const Tensor& tensor, std::optional<std::intptr_t> stream) {
  if (!stream || *stream == -1) return nullptr;
  if (!tensor.storage().on_device()) throw nb::buffer_error("a host tensor takes no stream");
  if (*stream <= 0) throw nb::buffer_error("a DLPack stream is -1, 1, 2 or a stream's handle");
  return *stream == 1 ? nullptr : reinterpret_cast<cuda::Stream>(*stream);
}

nb::object export_dlpack(const PyTensor& self, std::optional<std::intptr_t> stream_number,
                         std::optional<IntPair> max_version, std::optional<IntPair> device,
                         std::optional<bool> copy) {
  Tensor tensor = self.tensor();
  const cuda::Stream stream = parse_stream(tensor, stream_number);
  if (device && *device != dlpack_device(self)) {
    throw nb::buffer_error("the tensor cannot be exported to another device");
  }
  if (tensor.storage().on_device()) share_the_gpu_with_torch();
  const bool copied = copy.value_or(false);
  const bool read_only = self.read_only && !copied;
  if (copied) {
    const Domain domain = Domain::of(tensor.storage());
    const WithoutGil unlocked(should_release_gil(tensor.nbytes()));
    tensor = tensor.storage().on_device()
                 ? cuda::copy(domain, tensor, cuda::device_of(tensor), stream)
                 : domain.copy(tensor);
  }
  if (max_version && max_version->first >= 1) {
    const std::uint64_t flags = (read_only ? DLPACK_FLAG_BITMASK_READ_ONLY : 0) |
                                (copied ? DLPACK_FLAG_BITMASK_IS_COPIED : 0);
    return make_capsule(std::move(tensor), flags, stream);
  }
  if (read_only) throw nb::buffer_error("DLPack before 1.0 cannot mark a tensor read-only");
  return make_capsule(std::move(tensor), std::nullopt, stream);
}

std::string describe(const PyTensor& self) {
  return std::string("tensorlease.Tensor(shape=") +
         nb::repr(to_tuple(self.tensor().shape())).c_str() + ", dtype='" +
         to_string(self.tensor().dtype()) +
         (self.tensor().storage().on_device() ? "', on a GPU)" : "')");
}

bool wait(const PyTensor& self, std::optional<double> timeout) {
  const Timeout limit = to_timeout(timeout);
  return !self.tensor().storage().on_device() ||
         may_wait([&] { return cuda::wait(self.tensor(), limit); });
}

// Returns a tensor of the bytes at `address`, or None unless they are all in one shared storage.
nb::object find_bytes(std::uintptr_t address, std::size_t size) {
  const auto* start = reinterpret_cast<const std::byte*>(address);
  const Storage storage = detail::LentTensor::find(start);
  if (!storage) return nb::none();
  const auto offset = static_cast<std::size_t>(start - storage.data());
  if (size > storage.size() - offset) return nb::none();
  return make_array({storage, uint8, {static_cast<std::int64_t>(size)}, {}, offset},
                    Library::tensorlease);
}

Tensor lent_view(nb::handle array, const Elements& elements) {
  Tensor tensor = find_shared(array, elements);
  if (!tensor) {
    throw InvalidArgument("this " + type_name_of(array) +
                          " is not in shared memory; Domain.copy makes one that is");
  }
  return tensor;
}

nb::object to_py_tensor(nb::handle array) {
  if (nb::isinstance<PyTensor>(array)) {
    as_py_tensor(array);  // This raises for an uninitialised tensor.
    return nb::borrow(array);
  }
  const auto [elements, owner] = foreign_elements(array);
  return make_array(lent_view(array, elements), Library::tensorlease, elements.read_only);
}

nb::object pin(nb::handle array, int device) {
  return make_pinned_capsule(shared_view(array), device);
}

bool is_lent(std::uintptr_t address) {
  return static_cast<bool>(detail::LentTensor::find(reinterpret_cast<const void*>(address)));
}

nb::object ndarray_at(std::uintptr_t storage_address) {
  return ndarray_under(reinterpret_cast<const void*>(storage_address));
}

nb::object read_only_view(const PyTensor& self) {
  return make_array(self.tensor(), Library::tensorlease, true);
}

std::int64_t fetch_add(const PyTensor& self, std::int64_t index, std::int64_t amount) {
  return std::atomic_ref(*self.tensor().select(0, index).data<std::int64_t>()).fetch_add(amount);
}

}  // namespace

Tensor shared_view(nb::handle array) {
  if (nb::isinstance<PyTensor>(array)) return as_py_tensor(array).tensor();
  return lent_view(array, foreign_elements(array).first);
}

void bind_tensor(nb::module_& module) {
  static const std::array<PyType_Slot, 3> slots{{
      {Py_bf_getbuffer, reinterpret_cast<void*>(get_buffer)},
      {Py_bf_releasebuffer, reinterpret_cast<void*>(release_buffer)},
      {0, nullptr},
  }};
  using Self = const PyTensor&;
  PublicClass<PyTensor>(module, "Tensor", nb::type_slots(slots.data()))
      .def_prop_ro("shape", [](Self self) { return to_tuple(self.tensor().shape()); })
      .def_prop_ro("strides", [](Self self) { return to_tuple(self.tensor().strides()); })
      .def_prop_ro("dtype", [](Self self) { return to_string(self.tensor().dtype()); })
      .def_prop_ro("nbytes", [](Self self) { return self.tensor().nbytes(); })
      .def_prop_ro("domain", [](Self self) { return Domain::of(self.tensor().storage()); })
      .def_prop_ro("read_only", [](Self self) { return self.read_only; })
      .def("data_ptr",
           [](Self self) { return reinterpret_cast<std::uintptr_t>(self.tensor().data()); })
      .def("torch", [](Self self) { return make_array(self.tensor(), Library::torch); })
      .def("numpy",
           [](Self self) { return make_array(self.tensor(), Library::numpy, self.read_only); })
      .def("jax",
           [](Self self) {
             return callbacks::view_in_jax(
                 make_array(self.tensor(), Library::tensorlease, self.read_only));
           })
      .def("__dlpack__", export_dlpack, nb::kw_only(), "stream"_a = nb::none(),
           "max_version"_a = nb::none(), "dl_device"_a = nb::none(), "copy"_a = nb::none())
      .def("__dlpack_device__", dlpack_device)
      .def_prop_ro("device", device_name)
      .def("wait", wait, "timeout"_a = nb::none())
      .def("__repr__", describe)
      .def("_fetch_add", fetch_add, "index"_a, "amount"_a);

  module.def("from_dlpack", to_py_tensor, "array"_a, docstring("from_dlpack"));
  module.def("_pin", pin, "array"_a, "device"_a);
  module.def("_find_bytes", find_bytes, "address"_a, "size"_a);
  module.def("_is_lent", is_lent, "address"_a);
  module.def("_ndarray_under", ndarray_at, "storage_address"_a);
  module.def("_read_only", read_only_view, "tensor"_a);
}

}  // namespace tensorlease::python
