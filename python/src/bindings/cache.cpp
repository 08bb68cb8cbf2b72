// SPDX-License-Identifier: Apache-2.0
// The bindings of `Cache`.
#include <nanobind/stl/optional.h>

#include "bindings/bindings.hpp"
#include "bindings/stats.hpp"
#include "codec/codec.hpp"
#include "daemon_threads.hpp"
#include "gil.hpp"
#include "tensorlease/ipc/cache_lookup.hpp"

namespace tensorlease::python {

namespace {

using namespace nb::literals;
using detail::CacheAccess;
using detail::CacheLookup;

CacheKey parse_key(nb::handle key) {
  if (PyUnicode_Check(key.ptr()) != 0) {
    if (const std::optional<std::string_view> text = utf8(key)) return *text;
    return bytes_view(checked(PyUnicode_AsEncodedString(key.ptr(), "utf-8", "surrogatepass")));
  }
  if (PyBytes_Check(key.ptr()) != 0) return std::as_bytes(std::span(bytes_view(key)));
  if (PyIndex_Check(key.ptr()) == 0) {
    throw nb::type_error(
        ("the key of a cache is an integer, a string or bytes, not " + type_name_of(key)).c_str());
  }
  const nb::object number = checked(PyNumber_Index(key.ptr()));
  int overflow = 0;
  const long long small = PyLong_AsLongLongAndOverflow(number.ptr(), &overflow);
  if (overflow == 0) return small;
  return CacheAccess::integer_key(printable(checked(PyNumber_ToBase(number.ptr(), 10))));
}

// Offers a computed value to the cache, and returns what the key then has. The computation is not
// lost to a domain that has no room for it.
std::optional<Message> offer(const CacheLookup& lookup, nb::handle value, const Domain& domain,
                             bool copies_shared) {
  CopyBudget budget{may_wait([&] { return lookup.room(); }), copies_shared};
  try {
    const Message message = encode(value, domain, Sharing::copy, nullptr, nullptr, &budget);
    return may_wait([&] { return lookup.keep(message); });
  } catch (const std::exception& error) {
    if (!is_out_of_memory(error)) throw;
    lookup.reject();
    return std::nullopt;
  }
}

nb::object get(const PyCache& self, nb::handle key, nb::handle absent) {
  const CacheKey parsed = parse_key(key);
  const std::optional<Message> value = may_wait([&] { return self.cache.get(parsed); });
  return value ? decode(*value, Writability::read_only) : nb::borrow(absent);
}

bool put(const PyCache& self, nb::handle key, nb::handle value) {
  const CacheKey parsed = parse_key(key);
  park_this_thread_at_exit();
  const std::optional<Message> message = encode_within({self.cache.capacity()}, value, self.domain);
  if (PyErr_CheckSignals() != 0) throw nb::python_error();
  const WithoutGil unlocked(message && should_release_gil(message->payload().size()));
  if (message) return self.cache.put(parsed, *message);
  CacheAccess::reject(self.cache, parsed);
  return false;
}

nb::object get_or_compute(const PyCache& self, nb::handle key, nb::handle function,
                          std::optional<double> timeout) {
  const CacheKey parsed = parse_key(key);
  if (PyCallable_Check(function.ptr()) == 0) {
    throw nb::type_error(
        ("get_or_compute needs a function to call, not " + type_name_of(function)).c_str());
  }
  std::optional<Message> value;
  bool is_computed = false;
  {
    CacheLookup lookup(self.cache, parsed);
    value = may_wait([&, limit = to_timeout(timeout)] { return lookup.get_or_claim(limit); });
    if (!value) {
      nb::object computed = function();
      value = offer(lookup, computed, self.domain, false);
      if (!value) return computed;
      is_computed = true;
    }
  }
  try {
    return decode(*value, Writability::read_only);
  } catch (const std::exception&) {
    // A result that cannot be unpickled would make every later call with this key fail.
    if (is_computed) may_wait([&] { return self.cache.remove(parsed); });
    throw;
  }
}

// This is `get_or_compute` for `CachedDataset`, whose samples may lie in buffers that are used
// again. It keeps a copy even of shared arrays, if memory allows, and returns what was computed. It
// computes too if another caller has not finished by the timeout.
nb::object get_or_keep_copy(const PyCache& self, nb::handle key, nb::handle compute,
                            std::optional<double> timeout) {
  const CacheKey parsed = parse_key(key);
  CacheLookup lookup(self.cache, parsed);
  const std::optional<Message> value = may_wait([&, limit = to_timeout(timeout)] {
    return lookup.get_or_claim(limit, detail::IfClaimed::wait_or_compute);
  });
  if (value) return decode(*value, Writability::read_only);
  nb::object computed = compute();
  offer(lookup, computed, self.domain, true);
  return computed;
}

bool remove(const PyCache& self, nb::handle key) {
  return may_wait([&, parsed = parse_key(key)] { return self.cache.remove(parsed); });
}

bool contains(const PyCache& self, nb::handle key) { return self.cache.contains(parse_key(key)); }

nb::object stats(const PyCache& self) {
  return convert_stats(callbacks::stats_types.get(), self.cache.stats());
}

}  // namespace

void bind_cache(nb::module_& module) {
  using Self = const PyCache&;
  PublicClass<PyCache>(module, "Cache")
      .def("get", get, "key"_a.none(), "default"_a = nb::none())
      .def("_put", put, "key"_a.none(), "value"_a.none())
      .def("get_or_compute", get_or_compute, "key"_a.none(), "function"_a.none(),
           "timeout"_a = nb::none())
      .def("_get_or_keep_copy", get_or_keep_copy, "key"_a, "compute"_a, "timeout"_a.none())
      .def("_remove", remove, "key"_a.none())
      .def("clear", [](Self self) { without_gil([&] { self.cache.clear(); }); })
      .def("stats", stats)
      .def("__contains__", contains, "key"_a.none())
      .def("__len__", [](Self self) { return self.cache.size(); })
      .def_prop_ro("name", [](Self self) { return decode_name(self.cache.name()); })
      .def_prop_ro("capacity", [](Self self) { return self.cache.capacity(); })
      .def_prop_ro("policy", [](Self self) { return detail::enum_name(self.cache.policy()); })
      .def_prop_ro("domain", [](Self self) { return self.domain; });
}

}  // namespace tensorlease::python
