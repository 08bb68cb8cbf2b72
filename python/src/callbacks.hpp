// SPDX-License-Identifier: Apache-2.0
// The table of every object that the native module needs from the Python package.
//
// The package's `_callbacks.py` fills the table when the package is imported. To add a callback,
// add a line here and a line with the same name there.
#pragma once

#include <nanobind/nanobind.h>

#include <atomic>
#include <utility>

#include "py_domain.hpp"

namespace tensorlease::python {

namespace nb = nanobind;

/// A Python function, class or other object that the package registers under a name. The object is
/// kept until the process ends. Only a thread that is attached to the interpreter may use it.
class Callback {
 public:
  /// A callback with a `loader` is registered on first use: the loader imports a large library, and
  /// returns a dict of all the callbacks that name it.
  explicit Callback(const char* name, Callback* loader = nullptr) noexcept
      : name_(name), loader_(loader), next_(std::exchange(first, this)) {}

  nb::handle get() {
    if (object_.load() == nullptr) load();
    return object_.load();
  }
  template <typename... Arguments>
  nb::object operator()(Arguments&&... arguments) {
    return get()(std::forward<Arguments>(arguments)...);
  }

  /// Registers the callbacks of `loader`, or those without a loader if it is null. Raises
  /// `ImportError`, and registers nothing, unless `objects` has exactly their names.
  static void register_all(const Callback* loader, const nb::dict& objects);

 private:
  void load();

  static inline constinit Callback* first = nullptr;
  const char* name_;
  Callback* loader_;
  Callback* next_;
  std::atomic<PyObject*> object_ = nullptr;
};

/// Returns the process's `Api`, which is made on first use and never destroyed. Its constructor may
/// import a library and so give up the GIL, on which the guard of an ordinary static would
/// deadlock. If two threads make one at once, both get the first.
template <typename Api>
const Api& load_once() {
  static constinit std::atomic<const Api*> loaded = nullptr;
  const Api* first = loaded.load();
  if (first != nullptr) return *first;
  const Api* made = new Api;
  return loaded.compare_exchange_strong(first, made) ? *made : *first;
}

namespace callbacks {

// `errors` and `stats_types` are modules, whose classes are looked up by their public names.
inline Callback errors{"errors"};
inline Callback queue_full{"queue_full"};
inline Callback queue_empty{"queue_empty"};
inline Callback is_from_handler{"is_from_handler"};
inline Callback send_again_at_exit{"send_again_at_exit"};
inline Callback do_nothing{"do_nothing"};
inline Callback keep_guard_in_workers{"keep_guard_in_workers"};

inline Callback message_type{"message_type"};
inline Callback catalog_entry_type{"catalog_entry_type"};
inline Callback stats_types{"stats_types"};
inline Callback parse_dtype{"parse_dtype"};
inline Callback parse_device{"parse_device"};
inline Callback find_ml_dtype{"find_ml_dtype"};
inline Callback view_in_jax{"view_in_jax"};
inline Callback view_on_host{"view_on_host"};
inline Callback dump_pickle{"dump_pickle"};
inline Callback load_pickle{"load_pickle"};
// `pickle_rules` is a module, whose members are looked up by their names.
inline Callback pickle_rules{"pickle_rules"};
inline Callback reducer_tables{"reducer_tables"};

inline Callback load_numpy{"load_numpy"};
inline Callback numpy_api{"numpy_api", &load_numpy};
inline Callback numpy_asarray{"numpy_asarray", &load_numpy};
inline Callback has_own_array_reducer{"has_own_array_reducer", &load_numpy};
inline Callback is_domain_array{"is_domain_array", &load_numpy};

inline Callback load_numpy_scalars{"load_numpy_scalars"};
inline Callback numpy_scalar_types{"numpy_scalar_types", &load_numpy_scalars};
inline Callback numpy_booleans{"numpy_booleans", &load_numpy_scalars};

inline Callback load_torch{"load_torch"};
inline Callback torch_module{"torch_module", &load_torch};
inline Callback sample_tensor{"sample_tensor", &load_torch};
inline Callback sample_allocation{"sample_allocation", &load_torch};
inline Callback has_own_tensor_reducer{"has_own_tensor_reducer", &load_torch};
inline Callback sample_from_numpy{"sample_from_numpy", &load_torch};
inline Callback is_sent_by_torch{"is_sent_by_torch", &load_torch};
inline Callback check_exportable{"check_exportable", &load_torch};
inline Callback share_tensor{"share_tensor", &load_torch};
inline Callback copy_empty_tensor{"copy_empty_tensor", &load_torch};
inline Callback view_of_storage{"view_of_storage", &load_torch};
inline Callback current_stream{"current_stream", &load_torch};
inline Callback copy_to_pool{"copy_to_pool", &load_torch};
inline Callback prepare_to_lend{"prepare_to_lend", &load_torch};
inline Callback share_the_gpu{"share_the_gpu", &load_torch};
inline Callback empty_cuda_cache{"empty_cuda_cache", &load_torch};

}  // namespace callbacks

}  // namespace tensorlease::python
