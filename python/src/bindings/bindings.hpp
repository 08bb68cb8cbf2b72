// SPDX-License-Identifier: Apache-2.0
// The parts of the module `tensorlease._native`. Its documentation is in _native.pyi.
#pragma once

#include <nanobind/nanobind.h>

#include "codec/cargo.hpp"

namespace tensorlease::python {

/// `tensorlease.Queue`.
struct PyQueue {
  Domain domain;
  Queue queue;
  Sharing sharing = Sharing::copy;
};

/// `tensorlease.Topic`.
struct PyTopic {
  Domain domain;
  Topic topic;
};

/// `tensorlease.Subscription`.
struct PySubscription {
  PyTopic of;
  Subscription subscription;
};

/// `tensorlease.Catalog`.
struct PyCatalog {
  Domain domain;
  Catalog catalog;
};

/// `tensorlease.Scope`.
struct PyScope {
  Domain domain;
  Scope scope;
};

void bind_tensor(nb::module_& module);
void bind_streams(nb::module_& module);
void bind_queue(nb::module_& module);
void bind_topic(nb::module_& module);
void bind_catalog(nb::module_& module);
void bind_domain(nb::module_& module);
void bind_raw(nb::module_& module);

/// A view of an array that is in shared memory. Throws `InvalidArgument` for any other.
Tensor shared_view(nb::handle array);

/// The bytes of a `str`, `bytes` or path.
std::string name_of(nb::handle name);
/// Throws `InvalidArgument`, saying `what` it is, for a negative number.
std::size_t to_count(nb::handle number, const char* what);
const char* name_policy(TopicPolicy policy) noexcept;

/// An int, or a sequence of them.
DimList parse_shape(nb::handle shape);

}  // namespace tensorlease::python
