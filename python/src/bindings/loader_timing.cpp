// SPDX-License-Identifier: Apache-2.0
// The timers of a data loader's trainer and workers.
//
// They are native so that they cost little for each sample, and add no frame to a traceback. They
// keep no Python object between calls, since the garbage collector cannot see into them.
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string_view.h>

#include <array>

#include "bindings/bindings.hpp"
#include "copied_bytes.hpp"
#include "gil.hpp"
#include "objects.hpp"
#include "tensorlease/ipc/loader_record.hpp"

namespace tensorlease::python {

namespace {

using namespace nb::literals;
using detail::LoaderPhase;
using detail::LoaderRecord;
using detail::PhaseClock;

// The contents of a `_LoaderRecord`.
struct PyLoaderRecord {
  LoaderRecord::Pointer record;
};

// Returns the arguments of `LoaderStats`.
nb::dict read_record(const PyLoaderRecord& self) {
  const detail::LoaderStats stats = self.record->read();
  const auto seconds = [](std::uint64_t time) { return static_cast<double>(time) / 1e9; };
  nb::dict fields;
  fields["dataset"] = decode_name(stats.dataset);
  fields["batches"] = stats.batches;
  fields["dataset_seconds"] = seconds(stats.dataset_time);
  fields["collation_seconds"] = seconds(stats.collation_time);
  fields["wait_seconds"] = seconds(stats.wait_time);
  fields["trainer_seconds"] = seconds(stats.trainer_time);
  fields["bytes_copied"] = stats.bytes_copied;
  for (const char* name : {"slowest_index", "slowest_seconds", "bottleneck"}) {
    fields[name] = nb::none();
  }
  if (stats.slowest_time != 0) {
    fields["slowest_index"] =
        stats.slowest_key.empty() ? nb::cast(stats.slowest_index) : decode_name(stats.slowest_key);
    fields["slowest_seconds"] = seconds(stats.slowest_time);
  }
  const detail::LoaderBottleneck bottleneck = detail::find_bottleneck(stats);
  if (stats.batches != 0 && bottleneck != detail::LoaderBottleneck::none) {
    fields["bottleneck"] = detail::enum_name(bottleneck);
  }
  return fields;
}

// Times the process that takes a loader's batches.
class TrainerTimer {
 public:
  explicit TrainerTimer(const PyLoaderRecord& record) : clock_(record.record, PhaseClock::trainer) {
    begin_epoch();
  }

  void begin_epoch() noexcept {
    clock_.record().begin_epoch();
    rest();
  }
  void begin_wait() noexcept { begin_wait_at(PhaseClock::now()); }
  void end_wait(bool has_batch) noexcept { end_wait_at(PhaseClock::now(), has_batch); }
  void rest() noexcept { clock_.enter(LoaderPhase::none, PhaseClock::now()); }

  void begin_wait_at(std::uint64_t time) noexcept {
    copied_before_ = copied_bytes;
    thread_ = &copied_bytes;
    clock_.enter(LoaderPhase::wait, time);
  }
  void end_wait_at(std::uint64_t time, bool has_batch) noexcept {
    if (has_batch) clock_.record().add_batch();
    // The epoch may have ended during the wait, and another thread may have begun the wait.
    if (clock_.phase() != LoaderPhase::wait) return;
    if (&copied_bytes == thread_) clock_.record().add_copied_bytes(copied_bytes - copied_before_);
    clock_.enter(LoaderPhase::trainer, time);
  }

 private:
  PhaseClock clock_;
  std::uint64_t copied_before_ = 0;
  const void* thread_ = nullptr;
};

// The slowest of the samples of one batch that have been timed so far.
class SlowestInBatch {
 public:
  struct Sample {
    std::uint64_t time = 0;
    Py_ssize_t position = 0;
    Py_ssize_t count = 0;
    nb::object key = {};
  };

  void add(std::uint64_t time, nb::object key) noexcept {
    const nb::ft_lock_guard lock(mutex_);
    if (time > slowest_.time) {
      slowest_.time = time, slowest_.position = slowest_.count;
      std::swap(slowest_.key, key);  // The old key ends once the lock is free.
    }
    ++slowest_.count;
  }
  // Returns the slowest sample, and begins a new batch.
  Sample take() noexcept {
    const nb::ft_lock_guard lock(mutex_);
    return std::exchange(slowest_, {});
  }

 private:
  // Several threads may fetch from one loader that has no workers.
  nb::ft_mutex mutex_;
  Sample slowest_;
};

// Stands for a batch's indices in torch's loop over them. One sample is fetched between two steps.
struct TimedIndices {
  nb::object indices;
  nb::object timer;  // This owns `slowest`.
  SlowestInBatch* slowest = nullptr;
  nb::object iterator = {};
  nb::object current = {};
  std::uint64_t last_step = 0;

  static TimedIndices& of(PyObject* self) noexcept { return *nb::inst_ptr<TimedIndices>(self); }
  static Py_ssize_t size(PyObject* self) noexcept { return PyObject_Size(of(self).indices.ptr()); }
  static PyObject* begin(PyObject* self) noexcept {
    const nb::ft_object_guard guard(self);
    TimedIndices& timed = of(self);
    if (!timed.iterator.is_valid())
      timed.iterator = nb::steal(PyObject_GetIter(timed.indices.ptr()));
    return timed.iterator.is_valid() ? Py_NewRef(self) : nullptr;
  }
  static PyObject* step(PyObject* self) noexcept {
    const nb::ft_object_guard guard(self);
    TimedIndices& timed = of(self);
    const std::uint64_t now = PhaseClock::now();
    if (timed.current.is_valid())
      timed.slowest->add(now - timed.last_step, std::move(timed.current));
    timed.last_step = now;
    PyObject* next = timed.iterator.is_valid() ? PyIter_Next(timed.iterator.ptr()) : nullptr;
    timed.current = nb::borrow(next);
    return next;
  }
};

// Records a sample under its index, or under the text of any other key.
void add_sample(LoaderRecord& record, std::uint64_t time, nb::handle key) {
  if (PyIndex_Check(key.ptr()) != 0) {
    const Py_ssize_t index = PyNumber_AsSsize_t(key.ptr(), PyExc_OverflowError);
    if (index >= 0) return record.add_sample(time, index, {});
    // An array of several indices claims to be an index too.
    if (PyErr_Occurred() != nullptr && PyErr_ExceptionMatches(PyExc_Exception) == 0) {
      throw nb::python_error();
    }
    PyErr_Clear();
  }
  const bool is_text = nb::isinstance<nb::str>(key) && PyUnicode_GetLength(key.ptr()) != 0;
  record.add_sample(time, 0, is_text ? printable(nb::borrow(key)) : repr_of(key));
}

// Times the dataset and the collation of one worker, or of a loader that has no workers.
class FetchTimer {
 public:
  FetchTimer(const PyLoaderRecord& record, std::optional<std::int32_t> worker_id)
      : clock_(record.record, worker_id.value_or(0)) {
    if (!worker_id) trainer_.emplace(record);
  }

  void begin_epoch(bool is_stream, bool is_batched, bool times_indices) noexcept {
    is_stream_ = is_stream, is_batched_ = is_batched, times_indices_ = times_indices;
    stream_position_ = 0;
  }

  // Calls `function(fetcher(), index)`. A worker's collation goes on until it calls `rest`.
  nb::object fetch(nb::handle function, nb::handle fetcher, nb::handle index) {
    fetch_start_ = PhaseClock::now();
    clock_.enter(LoaderPhase::dataset, fetch_start_);
    if (trainer_) trainer_->begin_wait_at(fetch_start_);
    nb::object batch;
    try {
      batch = function(fetcher(), times_indices_ ? timed(index) : nb::borrow(index));
    } catch (const nb::python_error& error) {
      stream_position_ += slowest_.take().count;
      if (trainer_ && error.matches(PyExc_StopIteration)) trainer_->rest();
      end_fetch(false);
      throw;
    }
    record_slowest(index);
    end_fetch(true);
    return batch;
  }

  nb::object collate(nb::handle function, nb::handle samples) {
    const std::uint64_t now = PhaseClock::now();
    if (clock_.phase() == LoaderPhase::dataset) {
      if (!is_batched_) slowest_.add(now - fetch_start_, {});
      clock_.enter(LoaderPhase::collation, now);
    }
    return function(samples);
  }

  // Returns an object that gives the same indices, and times the steps of a loop over them.
  nb::object timed(nb::handle indices) {
    return nb::cast(TimedIndices{nb::borrow(indices), nb::find(*this), &slowest_});
  }

  void rest() noexcept { clock_.enter(LoaderPhase::none, PhaseClock::now()); }

 private:
  void end_fetch(bool has_batch) noexcept {
    if (!trainer_) return;
    const std::uint64_t now = PhaseClock::now();
    clock_.enter(LoaderPhase::none, now);
    trainer_->end_wait_at(now, has_batch);
  }

  void record_slowest(nb::handle index) {
    const SlowestInBatch::Sample slowest = slowest_.take();
    const std::uint64_t position = stream_position_ + slowest.position;
    stream_position_ += slowest.count;
    LoaderRecord& record = clock_.record();
    if (!record.is_slowest(slowest.time)) return;
    if (is_stream_) return record.add_sample(slowest.time, position, {});
    try {
      nb::object key = is_batched_ ? slowest.key : nb::borrow(index);
      // In a subset of a subset, the loop that was timed has other indices than the loader.
      if (is_batched_ && !times_indices_) {
        key = checked(PyObject_GetItem(index.ptr(), nb::int_(slowest.position).ptr()));
      }
      add_sample(record, slowest.time, key);
    } catch (const nb::python_error& error) {
      // A key that cannot be shown is no reason to lose the batch.
      if (!error.matches(PyExc_Exception)) throw;
    }
  }

  PhaseClock clock_;
  std::optional<TrainerTimer> trainer_;  // Without workers, the trainer waits for each fetch.
  bool is_stream_ = false;
  bool is_batched_ = false;
  bool times_indices_ = false;
  std::uint64_t fetch_start_ = 0;
  std::uint64_t stream_position_ = 0;
  SlowestInBatch slowest_;
};

// Adds all that this process copies from now on to a record, which then stays open until the exit.
void count_copies(const PyLoaderRecord& self) {
  static const LoaderRecord::Pointer* counted = nullptr;
  delete std::exchange(counted, new LoaderRecord::Pointer(self.record));
  on_copied_bytes = [](std::uint64_t bytes) noexcept { (*counted)->add_copied_bytes(bytes); };
}

PyLoaderRecord publish_record(const PyLoaderRecord& self, const Domain& domain) {
  return {may_wait([&] { return LoaderRecord::publish(domain, self.record); })};
}

std::optional<PyLoaderRecord> find_record(const Domain& domain, std::string_view id) {
  LoaderRecord::Pointer record = may_wait([&] { return LoaderRecord::find(domain, id); });
  return record ? std::optional(PyLoaderRecord{std::move(record)}) : std::nullopt;
}

}  // namespace

void bind_loader_timing(nb::module_& module) {
  nb::class_<PyLoaderRecord>(module, "_LoaderRecord", nb::is_final(), nb::is_weak_referenceable())
      .def("__init__",
           [](PyLoaderRecord* self, std::string_view id, const nb::str& dataset) {
             new (self) PyLoaderRecord{LoaderRecord::make_private(id, printable(dataset))};
           })
      .def("publish", publish_record)
      .def_static("find", find_record)
      .def("read", read_record)
      .def("set_workers",
           [](const PyLoaderRecord& self, std::uint32_t count) { self.record->set_workers(count); })
      .def("count_copies", count_copies);

  // A timer keeps the Python object of its record alive, since that is referred to weakly.
  nb::class_<TrainerTimer>(module, "_TrainerTimer", nb::is_final())
      .def(nb::init<const PyLoaderRecord&>(), nb::keep_alive<1, 2>())
      .def("begin_epoch", &TrainerTimer::begin_epoch)
      .def("begin_wait", &TrainerTimer::begin_wait)
      .def("end_wait", &TrainerTimer::end_wait)
      .def("rest", &TrainerTimer::rest);

  nb::class_<FetchTimer>(module, "_FetchTimer", nb::is_final())
      .def(nb::init<const PyLoaderRecord&, std::optional<std::int32_t>>(), "record"_a,
           "worker_id"_a.none(), nb::keep_alive<1, 2>())
      .def("begin_epoch", &FetchTimer::begin_epoch, nb::kw_only(), "is_stream"_a, "is_batched"_a,
           "times_indices"_a)
      .def("fetch", &FetchTimer::fetch, "function"_a, "fetcher"_a,
           "possibly_batched_index"_a.none())
      .def("collate", &FetchTimer::collate, "function"_a.none(), "samples"_a.none())
      .def("call_timed", [](FetchTimer& self, nb::handle function,
                            nb::handle indices) { return function(self.timed(indices)); })
      .def("rest", &FetchTimer::rest);

  static const std::array<PyType_Slot, 4> slots{{
      {Py_sq_length, reinterpret_cast<void*>(TimedIndices::size)},
      {Py_tp_iter, reinterpret_cast<void*>(TimedIndices::begin)},
      {Py_tp_iternext, reinterpret_cast<void*>(TimedIndices::step)},
      {0, nullptr},
  }};
  const nb::class_<TimedIndices> type(module, "_TimedIndices", nb::type_slots(slots.data()));
  module.def("_count_copied_bytes", count_copied_bytes);
}

}  // namespace tensorlease::python
