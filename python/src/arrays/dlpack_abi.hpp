// SPDX-License-Identifier: Apache-2.0
// The binary interface of DLPack 1.3. Distributions still package a header from before 1.0.
#pragma once

#include <Python.h>

#include <cstdint>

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
