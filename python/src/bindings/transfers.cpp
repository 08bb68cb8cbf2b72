// SPDX-License-Identifier: Apache-2.0
// The helpers that keep a send or a receive from losing its message when a signal handler raises.
#include "bindings/transfers.hpp"

#include <array>

namespace tensorlease::python {

namespace {

// The type of `_call`. `_call[function, argument, ...]` is `function(argument, ...)`, except that
// Python runs no signal handler after it.
struct CallBySubscript {};

PyObject* call_by_subscript(PyObject* /*self*/, PyObject* call) noexcept {
  // A thread that only gives jobs to a pool makes no other native call, yet it frees their tensors.
  park_this_thread_at_exit();
  if (!PyTuple_Check(call)) return PyObject_CallNoArgs(call);
  const Py_ssize_t size = Py_SIZE(call);
  std::array<PyObject*, 16> items{};
  if (size == 0 || std::cmp_greater(size, items.size())) {
    return PyErr_Format(PyExc_TypeError, "expected a function and at most 15 arguments");
  }
  for (Py_ssize_t index = 0; index < size; ++index) items[index] = PyTuple_GetItem(call, index);
  return PyObject_Vectorcall(items[0], &items[1], size - 1, nullptr);
}

}  // namespace

bool is_member_timeout(const std::exception& error) {
  const auto* raised = dynamic_cast<const nb::python_error*>(&error);
  if (raised == nullptr) return dynamic_cast<const TimeoutError*>(&error) != nullptr;
  return raised->matches(callbacks::errors.get().attr("DeadlineError")) &&
         raised->value().attr("_is_from_member").is(Py_True);
}

bool is_interruption(const std::exception& error) {
  const auto* raised = dynamic_cast<const nb::python_error*>(&error);
  try {
    if (!is_member_timeout(error) &&
        (raised == nullptr || !callbacks::is_from_handler(raised->value()).is(Py_True))) {
      return false;
    }
    callbacks::send_again_at_exit();
  } catch (const nb::python_error&) {
    // A second handler has raised. Its exception is dropped, so that the first exception propagates
    // and the message is kept.
  }
  return true;
}

void bind_transfers(nb::module_& module) {
  static const std::array<PyType_Slot, 2> slots{{
      {Py_mp_subscript, reinterpret_cast<void*>(call_by_subscript)},
      {0, nullptr},
  }};
  const nb::class_<CallBySubscript> type(module, "_CallBySubscript", nb::type_slots(slots.data()));
  module.attr("_call") = CallBySubscript();
  module.def("_park_this_thread_at_exit", park_this_thread_at_exit);
  module.def("_send_again", [] { may_wait(detail::Redelivery::send_again); });
}

}  // namespace tensorlease::python
