// SPDX-License-Identifier: Apache-2.0
// The bindings of `Domain` and `Scope`, and of tickets.
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>

#include <atomic>
#include <cmath>
#include <memory>

#include "arrays/copy.hpp"
#include "arrays/small_batches.hpp"
#include "bindings/bindings.hpp"
#include "bindings/stats.hpp"
#include "gil.hpp"
#include "tensorlease/ipc/queue_hint.hpp"
#include "tensorlease/ipc/stats_fields.hpp"

namespace tensorlease::python {

namespace {

using namespace nb::literals;

constexpr double default_seconds = std::chrono::duration<double>(default_timeout).count();

// The process stays in its default domain until it ends.
constinit std::atomic<const Domain*> chosen_default = nullptr;

struct Names {
  nb::object dtype = checked(PyUnicode_InternFromString("dtype"));
};

// Calls a method that takes a name. Such a method may wait for the heap's lock.
template <auto method>
auto by_name(const Domain& self, nb::handle name) {
  return may_wait([&, key = parse_name(name)] { return (self.*method)(key); });
}

// Calls a method that finds a channel by its name, and wraps the result in a `Handle`.
template <typename Handle, auto method>
std::optional<Handle> find(const Domain& self, nb::handle name) {
  const auto channel = by_name<method>(self, name);
  return channel ? std::optional(Handle{self, *channel}) : std::nullopt;
}

void adopt_default(const Domain& domain) {
  auto copy = std::make_unique<Domain>(domain);
  const Domain* earlier = nullptr;
  if (chosen_default.compare_exchange_strong(earlier, copy.get())) std::ignore = copy.release();
}

// Unlike `Domain::open_default`, this starts no thread in a forked child that has inherited one.
Domain default_domain() {
  if (chosen_default == nullptr) adopt_default(without_gil(Domain::open_default));
  return *chosen_default;
}

bool is_default(const Domain& self) { return chosen_default != nullptr && *chosen_default == self; }

nb::str describe(const PyDomain& self) {
  return nb::str(self.is_closed() ? "<closed tensorlease.Domain {!r}>" : "tensorlease.Domain({!r})")
      .format(decode_name(self.name()));
}

// A closed object equals only itself, since its domain may have ended.
bool is_equal(PyDomain& self, PyDomain& other) {
  const BorrowedDomain first(self);
  const BorrowedDomain second(other);
  return &self == &other || (first && second && first.get() == second.get());
}

nb::object enter(nb::pointer_and_handle<PyDomain> self) {
  std::ignore = BorrowedDomain(*self.p).get();
  return nb::borrow(self.h);
}

void open_domain(PyDomain* self, nb::handle name, std::optional<std::string_view> backing,
                 nb::handle capacity, std::optional<double> timeout) {
  if (name.is_none() && (backing || !capacity.is_none())) {
    throw InvalidArgument(
        "the default domain takes its options from TENSORLEASE_BACKING and TENSORLEASE_CAPACITY");
  }
  DomainOptions options{.timeout = to_timeout(timeout)};
  if (!capacity.is_none()) options.capacity = parse_count(capacity, "the capacity");
  if (backing) {
    if (backing != "shm" && backing != "memfd") {
      throw InvalidArgument("the backing is '" + std::string(*backing) + "', not 'shm' or 'memfd'");
    }
    options.backing = backing == "shm" ? Backing::shm : Backing::memfd;
  }
  const std::string address = name.is_none() ? default_domain().name() : parse_name(name);
  new (self) PyDomain(without_gil([&] { return Domain::open(address, options); }));
}

Domain join_domain(nb::handle name, std::optional<double> timeout) {
  const std::string address = parse_name(name);
  return without_gil([&, limit = to_timeout(timeout)] { return Domain::join(address, limit); });
}

nb::object empty(const Domain& self, nb::handle shape, nb::handle dtype, nb::handle device) {
  const DTypeArgument type = parse_dtype(dtype);
  const std::optional<int> gpu = parse_device(device, type.library);
  if (gpu && type.library == Library::numpy) throw InvalidArgument("numpy has no arrays on a GPU");
  const DimList sizes = parse_shape(shape);
  const cuda::Stream stream = gpu ? stream_of(type.library, *gpu) : nullptr;
  const auto allocate = [&] {
    return gpu ? cuda::empty(self, dims(sizes), type.dtype, *gpu, stream)
               : self.empty(dims(sizes), type.dtype);
  };
  const auto unlocked = [&] {
    return without_gil(allocate, gpu || should_release_gil(sizes, type.dtype));
  };
  return make_array(allocate_beside_torch(gpu.has_value(), unlocked), type.library);
}

// Returns a tensor to stack `samples` into, or None unless they are exactly torch tensors, all of
// one dtype, and the first is plain and on the host. In Python, these checks would cost a fifth of
// the time to collate small samples.
nb::object empty_batch(const Domain& self, nb::handle samples) {
  PyObject* dtype_name = load_once<Names>().dtype.ptr();
  const auto all = nb::steal<nb::tuple>(checked(PySequence_Tuple(samples.ptr())).release());
  nb::object dtype;
  for (const nb::handle sample : all) {
    if (library_of(sample) != Library::torch) return nb::none();
    nb::object own = checked(PyObject_GetAttr(sample.ptr(), dtype_name));
    if (dtype.is_valid() && !own.is(dtype)) return nb::none();
    dtype = std::move(own);
  }
  if (!dtype.is_valid()) return nb::none();
  const std::optional<Elements> first = plain_torch_elements(all[0]);
  if (!first || first->device || first->shape.size() == Tensor::max_ndim) return nb::none();
  DimList sizes = first->shape;
  sizes.insert(sizes.begin(), static_cast<std::int64_t>(all.size()));
  const auto allocate = [&] { return self.empty(dims(sizes), first->dtype); };
  return make_array(without_gil(allocate, should_release_gil(sizes, first->dtype)), Library::torch);
}

nb::object zeros(const Domain& self, nb::handle shape, nb::handle dtype) {
  const DTypeArgument type = parse_dtype(dtype);
  const DimList sizes = parse_shape(shape);
  const auto allocate = [&] { return self.zeros(dims(sizes), type.dtype); };
  return make_array(without_gil(allocate, should_release_gil(sizes, type.dtype)), type.library);
}

nb::object copy(const Domain& self, nb::handle array, nb::handle device) {
  Tensor tensor = copy_array(self, array, device);
  Library library = library_of(array).value_or(Library::tensorlease);
  if (library == Library::numpy && tensor.storage().on_device()) library = Library::tensorlease;
  return make_array(std::move(tensor), library);
}

nb::object share(const Domain& self, nb::handle array) {
  return make_array(share_array(self, array), Library::tensorlease);
}

nb::object copy_bytes(const Domain& self, std::uintptr_t address, std::int64_t size) {
  const auto copy = [&] {
    return self.copy(reinterpret_cast<const void*>(address), {size}, uint8);
  };
  return make_array(without_gil(copy, should_release_gil(size)), Library::torch);
}

bool collect(const Domain& self, double timeout) {
  return without_gil([&, limit = to_timeout(timeout)] { return cuda::collect(self, limit); });
}

std::optional<Timeout> parse_restart_timeout(std::optional<double> seconds) {
  if (!seconds) return std::nullopt;
  if (*seconds < 0) throw InvalidArgument("the restart timeout is negative");
  return to_timeout(seconds);
}

PyQueue open_queue(const Domain& self, nb::handle name, nb::handle capacity, nb::handle senders,
                   std::optional<bool> temporary, std::optional<double> restart_timeout,
                   nb::handle max_attempts) {
  QueueOptions options{.temporary = temporary,
                       .restart_timeout = parse_restart_timeout(restart_timeout)};
  if (!max_attempts.is_none()) options.max_attempts = parse_count(max_attempts, "max_attempts");
  if (nb::isinstance<nb::float_>(capacity) && nb::cast<double>(capacity) == INFINITY) {
    options.capacity = Queue::unbounded;
  } else if (!capacity.is_none()) {
    options.capacity = parse_count(capacity, "the capacity");
  }
  if (!senders.is_none()) options.senders = parse_count(senders, "the number of senders");
  return {self, may_wait([&, key = parse_name(name)] { return self.queue(key, options); })};
}

PyTopic open_topic(const Domain& self, nb::handle name, std::optional<std::string_view> policy,
                   nb::handle capacity, nb::handle senders, std::optional<bool> temporary,
                   std::optional<double> restart_timeout) {
  TopicOptions options{.temporary = temporary,
                       .restart_timeout = parse_restart_timeout(restart_timeout)};
  if (policy) {
    options.policy = policy == "latest" ? TopicPolicy::latest : TopicPolicy::wait;
    if (*policy != detail::enum_name(*options.policy)) {
      throw InvalidArgument("the policy is '" + std::string(*policy) + "', not 'wait' or 'latest'");
    }
  }
  if (!capacity.is_none()) options.capacity = parse_count(capacity, "the capacity");
  if (!senders.is_none()) options.senders = parse_count(senders, "the number of senders");
  return {self, may_wait([&, key = parse_name(name)] { return self.topic(key, options); })};
}

PyCache open_cache(const Domain& self, nb::handle name, nb::handle capacity,
                   std::optional<std::string_view> policy, std::optional<bool> temporary) {
  CacheOptions options{.temporary = temporary};
  if (policy) {
    options.policy = policy == "keep" ? CachePolicy::keep : CachePolicy::lru;
    if (*policy != detail::enum_name(*options.policy)) {
      throw InvalidArgument("the policy is '" + std::string(*policy) + "', not 'lru' or 'keep'");
    }
  }
  if (!capacity.is_none()) options.capacity = parse_count(capacity, "the capacity");
  return {self, may_wait([&, key = parse_name(name)] { return self.cache(key, options); })};
}

PyCatalog open_catalog(const Domain& self) { return {self, self.catalog()}; }

PyScope open_scope(const Domain& self, nb::handle name) {
  return {self, by_name<&Domain::scope>(self, name)};
}

nb::bytes make_ticket(const Domain& self, nb::handle array, const PyScope* scope) {
  const Tensor tensor = shared_view(array);
  const std::string ticket = may_wait(
      [&] { return scope == nullptr ? self.ticket(tensor) : self.ticket(tensor, scope->scope); });
  return nb::bytes(ticket.data(), ticket.size());
}

nb::object redeem_ticket(const nb::bytes& ticket, std::optional<double> timeout) {
  const std::string_view bytes(ticket.c_str(), ticket.size());
  const Timeout limit = to_timeout(timeout);
  return make_array(without_gil([&] { return redeem(bytes, limit); }), Library::tensorlease);
}

void check_no_leaks(const Domain& self, double timeout) {
  const nb::object collect_garbage = nb::module_::import_("gc").attr("collect");
  const Timeout limit = to_timeout(timeout);
  // Without a GIL, a collection frees only one level of the objects that a sleeping thread made.
  constexpr int more_collections = is_free_threaded ? 16 : 0;
  for (int left = more_collections;; --left) {
    collect_garbage();
    try {
      return without_gil([&] { self.check_no_leaks(left == 0 ? limit : Timeout{0}); });
    } catch (const LeakError&) {
      if (left == 0) throw;
    }
  }
}

void reserve(const Domain& self, nb::handle bytes) {
  without_gil([&, size = parse_count(bytes, "the size to reserve")] { self.reserve(size); });
}

nb::object stats(const Domain& self) {
  return convert_stats(callbacks::stats_types.get(), self.stats());
}

}  // namespace

void BorrowedDomain::throw_closed() const {
  const nb::str name = nb::repr(decode_name(owner_.name()));
  throw DomainError(std::string("cannot use domain ") + name.c_str() +
                    ": this Domain object is closed");
}

void bind_domain(nb::module_& module) {
  PublicClass<PyScope>(module, "Scope")
      .def_prop_ro("name", [](const PyScope& self) { return decode_name(self.scope.name()); })
      .def_prop_ro("domain", [](const PyScope& self) { return self.domain; });

  using Self = const Domain&;
  PublicClass<PyDomain>(module, "Domain")
      .def("__init__", open_domain, "name"_a = nb::none(), nb::kw_only(), "backing"_a = nb::none(),
           "capacity"_a = nb::none(), "timeout"_a.none() = default_seconds)
      .def_prop_ro("name", [](const PyDomain& self) { return decode_name(self.name()); })
      .def("empty", empty, "shape"_a, "dtype"_a, nb::kw_only(), "device"_a = nb::none())
      .def("zeros", zeros, "shape"_a, "dtype"_a)
      .def("copy", copy, "array"_a, nb::kw_only(), "device"_a = nb::none())
      .def("share", share, "array"_a)
      .def("collect", collect, "timeout"_a = 1.)
      .def("queue", open_queue, "name"_a, nb::kw_only(), "capacity"_a = nb::none(),
           "senders"_a = nb::none(), "temporary"_a = nb::none(), "restart_timeout"_a = nb::none(),
           "max_attempts"_a = nb::none())
      .def("find_queue", find<PyQueue, &Domain::find_queue>, "name"_a)
      .def("remove_queue", by_name<&Domain::remove_queue>, "name"_a)
      .def("topic", open_topic, "name"_a, nb::kw_only(), "policy"_a = nb::none(),
           "capacity"_a = nb::none(), "senders"_a = nb::none(), "temporary"_a = nb::none(),
           "restart_timeout"_a = nb::none())
      .def("find_topic", find<PyTopic, &Domain::find_topic>, "name"_a)
      .def("remove_topic", by_name<&Domain::remove_topic>, "name"_a)
      .def("cache", open_cache, "name"_a, "capacity"_a = nb::none(), nb::kw_only(),
           "policy"_a = nb::none(), "temporary"_a = nb::none())
      .def("find_cache", find<PyCache, &Domain::find_cache>, "name"_a)
      .def("remove_cache", by_name<&Domain::remove_cache>, "name"_a)
      .def("catalog", open_catalog)
      .def("scope", open_scope, "name"_a)
      .def("_ticket", make_ticket, "array"_a, "scope"_a.none())
      .def("reserve", reserve, "bytes"_a)
      .def("trim", [](Self self) { return without_gil([&] { return self.trim(); }); })
      .def("check_no_leaks", check_no_leaks, "timeout"_a = 1.)
      .def("stats", stats)
      .def("close", [](PyDomain& self) { self.close(); })
      .def("__enter__", enter)
      .def("__exit__", [](PyDomain& self, const nb::args&) { self.close(); })
      .def("__eq__", is_equal, nb::is_operator())
      .def("__hash__",
           [](const PyDomain& self) { return std::hash<std::string>{}(self.name()) >> 1; })
      .def("__repr__", describe)
      .def("_duplicate", [](Self self) { return self; })
      .def("_is_default", is_default)
      .def("_may_have_queue", detail::may_have_queue, "name"_a)
      .def("_adopt_as_default", adopt_default)
      .def("_empty_batch", empty_batch, "samples"_a)
      .def("_stack_small", stack_small, "samples"_a.none())
      .def("_collate_small", collate_small, "collate"_a, "rules"_a, "known_rules"_a,
           "samples"_a.none())
      .def("_copy_bytes", copy_bytes, "address"_a, "size"_a)
      .def_static("join", join_domain, "name"_a, "timeout"_a.none() = default_seconds,
                  docstring("Domain.join"));

  module.def("redeem", redeem_ticket, "ticket"_a, "timeout"_a.none() = default_seconds);
  module.def("_default_domain", default_domain);
  module.def("_has_default_domain", [] { return chosen_default != nullptr; });
}

}  // namespace tensorlease::python
