// SPDX-License-Identifier: Apache-2.0
// The declarations that the bindings share. The module `_native` is documented in _native.pyi.
#pragma once

#include "codec/array_table.hpp"

namespace tensorlease::python {

/// The contents of a `tensorlease.Queue`.
struct PyQueue {
  Domain domain;
  Queue queue;
  Sharing sharing = Sharing::copy;
};

/// The contents of a `tensorlease.Topic`.
struct PyTopic {
  Domain domain;
  Topic topic;
};

/// The contents of a `tensorlease.Subscription`.
struct PySubscription {
  PyTopic source;
  Subscription subscription;
};

/// The contents of a `tensorlease.Catalog`.
struct PyCatalog {
  Domain domain;
  Catalog catalog;
};

/// The contents of a `tensorlease.Cache`.
struct PyCache {
  Domain domain;
  Cache cache;
};

/// The contents of a `tensorlease.Scope`.
struct PyScope {
  Domain domain;
  Scope scope;
};

/// Returns the docstring that _native.pyi has for a name such as "Queue.get", or an empty string.
const char* docstring(const std::string& name);

/// An `nb::class_` that gives a public class, its methods and its properties their docstrings.
template <typename T>
class PublicClass : public nb::class_<T> {
 public:
  template <typename... Extra>
  PublicClass(nb::module_& module, const char* name, const Extra&... extra)
      : nb::class_<T>(module, name, docstring(name), nb::is_final(), extra...), name_(name) {
    this->attr("__module__") = "tensorlease";
  }
  template <typename Function, typename... Extra>
  PublicClass& def(const char* name, Function function, const Extra&... extra) {
    nb::class_<T>::def(name, function, extra..., docstring(name_ + '.' + name));
    return *this;
  }
  template <typename Getter>
  PublicClass& def_prop_ro(const char* name, Getter getter) {
    nb::class_<T>::def_prop_ro(name, getter, docstring(name_ + '.' + name));
    return *this;
  }

 private:
  std::string name_;
};

void bind_tensor(nb::module_& module);
void bind_transfers(nb::module_& module);
void bind_queue(nb::module_& module);
void bind_task(nb::module_& module);
void bind_topic(nb::module_& module);
void bind_catalog(nb::module_& module);
void bind_waiting(nb::module_& module);
void bind_cache(nb::module_& module);
void bind_domain(nb::module_& module);
void bind_allocation(nb::module_& module);
void bind_cuda(nb::module_& module);
void bind_stacking(nb::module_& module);
void bind_raw(nb::module_& module);
void bind_layout_planner(nb::module_& module);
void bind_sigint(nb::module_& module);
void bind_loader_timing(nb::module_& module);

/// Returns a view of an array in shared memory. Throws `InvalidArgument` for a private array.
Tensor shared_view(nb::handle array);

// These functions, in arguments.cpp, parse the arguments that several calls take.

/// Returns the bytes of a `str`, a `bytes` or a path.
std::string parse_name(nb::handle name);
/// Throws `InvalidArgument` for a negative number, which the error calls `what`.
std::size_t parse_count(nb::handle number, const char* what);

/// Accepts an int or a sequence of ints.
DimList parse_shape(nb::handle shape);

}  // namespace tensorlease::python
