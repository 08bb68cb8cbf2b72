// SPDX-License-Identifier: Apache-2.0
// The binary interface of DLPack 1.3. Distributions still package a header from before 1.0.
#pragma once

#include <Python.h>

#include <cstdint>

#include "tensorlease/dlpack.hpp"

namespace tensorlease::python::dl {

struct Version {
  std::uint32_t major;
  std::uint32_t minor;
};

struct Tensor {
  void* data;
  struct {
    std::int32_t device_type;
    std::int32_t device_id;
  } device;
  std::int32_t ndim;
  struct {
    std::uint8_t code;
    std::uint8_t bits;
    std::uint16_t lanes;
  } dtype;
  std::int64_t* shape;
  std::int64_t* strides;
  std::uint64_t byte_offset;
};

struct Legacy {
  static constexpr const char* capsule_name = "dltensor";
  static constexpr const char* used_capsule_name = "used_dltensor";

  Tensor dl_tensor;
  void* manager_ctx;
  void (*deleter)(Legacy*);
};

struct Versioned {
  static constexpr const char* capsule_name = "dltensor_versioned";
  static constexpr const char* used_capsule_name = "used_dltensor_versioned";
  static constexpr std::uint64_t read_only = 1;
  static constexpr std::uint64_t is_copied = 2;

  Version version;
  void* manager_ctx;
  void (*deleter)(Versioned*);
  std::uint64_t flags;
  Tensor dl_tensor;
};

/// The C functions that a library offers in `__dlpack_c_exchange_api__`. They return 0, or set a
/// Python error.
struct Exchange {
  static constexpr const char* capsule_name = "dlpack_exchange_api";

  Version version;
  const Exchange* older;
  void* allocate;
  void* export_owned;
  int (*import_owned)(Versioned*, PyObject**);
  int (*describe)(PyObject*, Tensor*);
  void* current_stream;
};

}  // namespace tensorlease::python::dl

namespace tensorlease::detail {

/// Throws `InvalidArgument` for a DLPack tensor whose elements `view_of` would describe wrongly.
template <typename Managed>
void check_dlpack(const Managed& managed) {
  const auto& tensor = managed.dl_tensor;
  if (tensor.ndim < 0 || std::cmp_greater(tensor.ndim, Tensor::max_ndim)) {
    throw InvalidArgument("the DLPack tensor has " + std::to_string(tensor.ndim) +
                          " dimensions, but the limit is " + std::to_string(Tensor::max_ndim));
  }
  if (tensor.ndim != 0 && tensor.shape == nullptr) {
    throw InvalidArgument("the DLPack tensor has dimensions, but no shape");
  }
  if (tensor.data == nullptr && tensor.byte_offset != 0) {
    throw InvalidArgument("the DLPack tensor has an offset, but no data");
  }
  if constexpr (VersionedDLPack<Managed>) {
    constexpr std::uint64_t is_padded = 4;
    if ((managed.flags & is_padded) != 0 && tensor.dtype.bits % 8 != 0) {
      throw InvalidArgument("the DLPack tensor pads its elements of " +
                            std::to_string(tensor.dtype.bits) +
                            " bits to bytes, but only packed ones are supported; view it as uint8");
    }
  }
}

}  // namespace tensorlease::detail
