// SPDX-License-Identifier: Apache-2.0
// The bindings of `Task` and `TaskError`.
#include <atomic>

#include "bindings/transfers.hpp"

namespace tensorlease::python {

namespace {

// The contents of a `tensorlease.Task`.
class PyTask : boost::noncopyable {
 public:
  explicit PyTask(Task task) : attempt_(task.attempt()), task_(std::move(task)) {}
  ~PyTask() {
    if (phase_ == Phase::taken && task_) detail::Redelivery::give_back(*std::move(task_));
  }

  // A message that cannot be decoded uses up an attempt, or it would come back for ever.
  void decode_message() {
    try {
      object_ = decode(task_.value().message(), Writability::read_only);
    } catch (const std::exception& error) {
      if (!is_interruption(error)) task_.reset();
      throw;
    }
  }

  nb::object enter() {
    Phase taken = Phase::taken;
    if (!phase_.compare_exchange_strong(taken, Phase::entered)) {
      throw InvalidArgument("this task has been entered before; take another");
    }
    return std::move(object_);
  }

  void exit(bool has_finished) {
    Phase entered = Phase::entered;
    if (!phase_.compare_exchange_strong(entered, Phase::ended)) {
      throw InvalidArgument("this task has not been entered, or has ended already");
    }
    if (has_finished) task_.value().finish();
    task_.reset();
  }

  [[nodiscard]] std::size_t attempt() const noexcept { return attempt_; }

 private:
  enum class Phase : std::uint8_t { taken, entered, ended };

  std::atomic<Phase> phase_{Phase::taken};
  std::size_t attempt_;
  std::optional<Task> task_;
  nb::object object_;
};

// Lets `receive_or_raise` take a task.
struct TaskSource {
  [[nodiscard]] std::optional<Task> receive(Timeout timeout) const { return queue.take(timeout); }
  [[nodiscard]] bool ended() const { return queue.ended(); }

  const Queue& queue;
};

nb::object take(const PyQueue& self, std::optional<double> timeout) {
  const CallDeadline deadline(to_timeout(timeout));
  std::optional<Task> taken = receive_or_raise(TaskSource{self.queue});
  if (!taken) throw ClosedError("queue \"" + self.queue.name() + "\" has ended");
  nb::object task = nb::inst_alloc(nb::type<PyTask>());
  auto* contents = new (nb::inst_ptr<PyTask>(task)) PyTask(*std::move(taken));
  nb::inst_mark_ready(task);
  try {
    contents->decode_message();
    return task;
  } catch (const std::exception& error) {
    if (!CallDeadline::passed() || !is_member_timeout(error)) throw;
  }
  raise_error(callbacks::queue_empty.get());
}

void translate_task_error(const std::exception_ptr& thrown, void* /*payload*/) {
  try {
    std::rethrow_exception(thrown);
  } catch (const TaskError& error) {
    const nb::object type = callbacks::errors.get().attr("TaskError");
    const nb::object raised = type(decode_name(error.what()));
    try {
      raised.attr("task") = decode(error.message(), Writability::as_sent);
    } catch (const nb::python_error& cause) {
      if (is_interruption(cause)) throw;
      raised.attr("__cause__") = cause.value();
    } catch (const Error& cause) {
      raised.attr("__cause__") = callbacks::errors.get().attr("Error")(decode_name(cause.what()));
    }
    PyErr_SetObject(type.ptr(), raised.ptr());
  }
}

}  // namespace

void bind_task(nb::module_& module) {
  nb::register_exception_translator(translate_task_error);
  const auto exit = [](PyTask& self, nb::handle kind, nb::handle, nb::handle) {
    self.exit(kind.is_none());
  };
  PublicClass<PyTask>(module, "Task")
      .def("__enter__", &PyTask::enter)
      .def("__exit__", exit, nb::arg().none(), nb::arg().none(), nb::arg().none())
      .def_prop_ro("attempt", &PyTask::attempt);
  module.def("_take", take, nb::arg(), nb::arg().none());
}

}  // namespace tensorlease::python
