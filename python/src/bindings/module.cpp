// SPDX-License-Identifier: Apache-2.0
// The module's entry point, its docstrings, and the translation of C++ errors.
#include <map>

#include "bindings/bindings.hpp"
#include "codec/canonical_storages.hpp"
#include "codec/pickle_format.hpp"
#include "guard.hpp"

namespace tensorlease::python {

namespace {

// Raises the Python error of that name, and returns true, if `error` is a `Kind`.
template <typename Kind>
bool raise_if(const Error* error, const char* name) {
  if (dynamic_cast<const Kind*>(error) == nullptr) return false;
  const nb::object type = callbacks::errors.get().attr(name);
  const nb::object raised = type(decode_name(error->what()));
  if constexpr (std::is_same_v<Kind, TimeoutError>) raised.attr("_is_from_member") = true;
  PyErr_SetObject(type.ptr(), raised.ptr());
  return true;
}

// A derived class must come before its base.
void translate(const std::exception_ptr& thrown, void* /*payload*/) {
  try {
    std::rethrow_exception(thrown);
  } catch (const Error& error) {
    static_cast<void>(raise_if<InvalidArgument>(&error, "InvalidArgumentError") ||
                      raise_if<OutOfMemory>(&error, "OutOfMemoryError") ||
                      raise_if<LimitError>(&error, "LimitError") ||
                      raise_if<TimeoutError>(&error, "DeadlineError") ||
                      raise_if<ClosedError>(&error, "ClosedError") ||
                      raise_if<TicketError>(&error, "TicketError") ||
                      raise_if<DomainError>(&error, "DomainError") ||
                      raise_if<NotExportable>(&error, "NotExportableError") ||
                      raise_if<ProducerGone>(&error, "ProducerGoneError") ||
                      raise_if<DeviceError>(&error, "DeviceError") ||
                      raise_if<LeakError>(&error, "LeakError") || raise_if<Error>(&error, "Error"));
  }
}

}  // namespace

const char* docstring(const std::string& name) {
  static const std::map<std::string_view, const char*> docstrings{
#include "docstrings.inc"
  };
  return docstrings.contains(name) ? docstrings.at(name) : "";
}

}  // namespace tensorlease::python

// NOLINTNEXTLINE(readability-identifier-naming,performance-unnecessary-value-param)
NB_MODULE(_native, module) {
  namespace python = tensorlease::python;
  // Objects that are still alive at exit are normal here: nothing depends on a destructor.
  nanobind::set_leak_warnings(false);
  nanobind::register_exception_translator(python::translate);
  module.attr("__version__") = TENSORLEASE_VERSION;
  module.def("_register_callbacks", [](const nanobind::kwargs& objects) {
    python::Callback::register_all(nullptr, objects);
  });
  module.def("_docstring", [](const char* name) { return python::docstring(name); });
  python::bind_tensor(module);
  python::bind_pickling(module);
  python::bind_canonical_storages(module);
  python::bind_guard(module);
  python::bind_transfers(module);
  python::bind_queue(module);
  python::bind_task(module);
  python::bind_topic(module);
  python::bind_catalog(module);
  python::bind_cache(module);
  python::bind_domain(module);
  python::bind_waiting(module);
  python::bind_allocation(module);
  python::bind_cuda(module);
  python::bind_stacking(module);
  python::bind_raw(module);
  python::bind_layout_planner(module);
  python::bind_sigint(module);
  python::bind_loader_timing(module);
}
