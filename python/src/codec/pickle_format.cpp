// SPDX-License-Identifier: Apache-2.0
// The native half of the pickler, which takes its arrays and stores what it writes.
#include "codec/pickle_format.hpp"

#include <memory>

#include "arrays/numpy.hpp"
#include "codec/manifest.hpp"

namespace tensorlease::python {

namespace {

enum class Fragment : std::uint8_t { in_body, in_tensor };

// The file that a pickler writes to. The pickler also asks it about each object that is not of a
// built-in type. A traceback can keep the sink alive after its message has been encoded, and the
// sink then refuses every call.
class PickleSink {
 public:
  struct Target {
    ArrayTable& table;
    Writer& out;
    nb::object fetch_array = {};
    nb::tuple special_types = {};
    nb::object reduce_special = {};
  };

  // Only the encoding thread may call the sink. Python code runs within a call, so another thread's
  // call could still be running when the target is destroyed.
  [[nodiscard]] Target& target() const {
    if (thread_ != PyThread_get_thread_ident() || target_ == nullptr) {
      throw nb::value_error("this thread is not encoding that message");
    }
    return *target_;
  }
  void attach(Target* target) noexcept { target_ = target; }

  void configure(nb::object fetch_array, nb::tuple special_types, nb::object reduce_special) const {
    Target& to = target();
    to.fetch_array = std::move(fetch_array);
    to.special_types = std::move(special_types);
    to.reduce_special = std::move(reduce_special);
  }

  // Adds an array that the pickler has not met yet, under a key of the outermost dict.
  void name(nb::handle array, const nb::str& key) const {
    Target& to = target();
    if (const std::optional<std::string_view> text = utf8(key)) to.table.add(array, text);
  }

  void write(nb::handle data) const {
    Target& to = target();
    Py_buffer view;
    if (PyObject_GetBuffer(data.ptr(), &view, PyBUF_ANY_CONTIGUOUS) != 0) throw nb::python_error();
    const std::unique_ptr<Py_buffer, void (*)(Py_buffer*)> release(&view, PyBuffer_Release);
    const std::string_view bytes(static_cast<const char*>(view.buf), view.len);
    if (bytes.size() < ArrayTable::long_bytes) {
      to.out.put(Fragment::in_body);
      to.out.put_text(bytes);
    } else {
      const std::uint32_t index = to.table.add_bytes(bytes);
      to.out.put(Fragment::in_tensor);
      to.out.put_size(index);
    }
  }

  // This is the pickler's `reducer_override`. For most objects it runs no Python code.
  [[nodiscard]] nb::object reduce(nb::handle object) const {
    Target& to = target();
    if (const std::optional<ArrayTable::Added> added = to.table.add(object)) {
      const nb::object arguments =
          added->is_bytes ? nb::make_tuple(added->index, nb::object(object.attr("dtype")))
                          : nb::make_tuple(added->index);
      return nb::make_tuple(to.fetch_array, arguments);
    }
    for (const nb::handle type : to.special_types) {
      if (PyType_Check(type.ptr()) != 0 &&
          PyObject_TypeCheck(object.ptr(), reinterpret_cast<PyTypeObject*>(type.ptr())) != 0) {
        return to.reduce_special(object);
      }
    }
    return nb::not_implemented();
  }

 private:
  Target* target_ = nullptr;
  unsigned long thread_ = PyThread_get_thread_ident();
};

}  // namespace

nb::object write_pickle(nb::handle object, ArrayTable& table, nb::handle channel_name,
                        Writer& out) {
  PickleSink::Target target{table, out};
  const nb::object sink = nb::cast(PickleSink());
  const auto detach = [](PickleSink* attached) { attached->attach(nullptr); };
  const std::unique_ptr<PickleSink, decltype(detach)> attached(nb::inst_ptr<PickleSink>(sink));
  attached->attach(&target);
  return callbacks::dump_pickle(object, sink, table.domain(), static_cast<int>(table.sharing()),
                                channel_name);
}

nb::object read_pickle(std::string_view body, const Message& message,
                       std::span<const nb::object> arrays) {
  nb::list fragments;
  for (Reader in{body}; !in.rest.empty();) {
    const auto fragment = in.get<Fragment>();
    if (fragment == Fragment::in_body) {
      fragments.append(make_bytes(in.get_text()));
    } else if (fragment == Fragment::in_tensor) {
      fragments.append(
          make_array(manifest::read_byte_row(message, in), Library::tensorlease, true));
    } else {
      fail_malformed();
    }
  }
  nb::list array_list;
  for (const nb::object& array : arrays) array_list.append(array);
  const bool is_short = fragments.size() == 1 && nb::isinstance<nb::bytes>(fragments[0]);
  return callbacks::load_pickle(is_short ? nb::object(fragments[0]) : nb::object(fragments),
                                array_list);
}

void bind_pickling(nb::module_& module) {
  nb::class_<PickleSink>(module, "_PickleSink", nb::is_final())
      .def("configure", &PickleSink::configure)
      .def("name", &PickleSink::name)
      .def("write", &PickleSink::write)
      .def("reduce", &PickleSink::reduce);
  module.def("_ndarray_from_bytes", ndarray_from_bytes);
}

}  // namespace tensorlease::python
