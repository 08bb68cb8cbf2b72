// SPDX-License-Identifier: Apache-2.0
#include "codec/codec.hpp"

#include "codec/pickled.hpp"
#include "codec/walk.hpp"

namespace tensorlease::python {

namespace {

constexpr std::string_view magic = "\x89TLP";

enum class Route : std::uint8_t { walked = 1, pickled = 2 };

Writer start_payload(Route route) {
  Writer out{std::string(magic)};
  out.put(route);
  return out;
}

Message finish(Cargo& cargo, Writer out) {
  constexpr std::size_t size_at = magic.size() + sizeof(Route);
  Writer body_size;
  body_size.put_size(out.bytes.size() - size_at);
  out.bytes.insert(size_at, body_size.bytes);
  Message message;
  cargo.load(message);
  out.bytes += cargo.manifest();
  message.set_payload(std::move(out.bytes));
  return message;
}

// Calls `visit(key, value)` for each item. Python code that runs meanwhile may change the dict.
template <typename Visit>
void for_each_item(nb::handle dict, Visit visit) {
  const Py_ssize_t size = PyDict_GET_SIZE(dict.ptr());
  PyObject* key = nullptr;
  PyObject* value = nullptr;
  for (Py_ssize_t at = 0; PyDict_Next(dict.ptr(), &at, &key, &value) != 0;) {
    visit(nb::borrow(key), nb::borrow(value));
    if (PyDict_GET_SIZE(dict.ptr()) != size) {
      throw std::runtime_error("dictionary changed size while it was being sent");
    }
  }
}

// Names the arrays of an outermost dict of any kind.
void name_arrays(nb::handle object, Cargo& cargo) {
  if (PyDict_Check(object.ptr()) == 0) return;
  for_each_item(object, [&cargo](const nb::object& key, const nb::object& value) {
    if (PyUnicode_CheckExact(key.ptr()) && library_of(value)) cargo.add(value, utf8(key));
  });
}

std::string payload_of(nb::handle message) {
  const nb::object payload = nb::getattr(message, "payload");
  if (PyObject_CheckBuffer(payload.ptr()) == 0) {
    throw nb::type_error(
        ("the payload of a Message is bytes, not " + type_name_of(payload)).c_str());
  }
  const auto bytes = nb::steal<nb::bytes>(checked(PyBytes_FromObject(payload.ptr())).release());
  return {bytes.c_str(), bytes.size()};
}

// A `tensorlease.Message` goes as it is, with nothing of Python's in it.
Message encode_bare(nb::handle object, const Domain& domain) {
  Cargo cargo(domain, Sharing::copy);
  for_each_item(object, [&cargo](const nb::object& key, const nb::object& value) {
    if (PyUnicode_Check(key.ptr()) == 0) {
      throw nb::type_error(("the keys of a Message are strings, not " + type_name_of(key)).c_str());
    }
    const nb::object name =
        checked(PyUnicode_AsEncodedString(key.ptr(), "utf-8", "surrogateescape"));
    const std::optional<Cargo::Added> added = cargo.add(
        value, std::string_view(PyBytes_AS_STRING(name.ptr()), PyBytes_GET_SIZE(name.ptr())));
    if (!added || added->is_bytes) {
      throw nb::type_error(("a Message maps strings to plain arrays, but its " + repr_of(key) +
                            " is a " + type_name_of(value) + " that needs pickling")
                               .c_str());
    }
  });
  Message message;
  message.set_payload(payload_of(object));
  cargo.load(message);
  return message;
}

nb::object decode_bare(const Message& message, Access access) {
  nb::dict tensors;
  for (const auto& [name, tensor] : message) {
    tensors[decode_name(name)] =
        make_array(tensor, Library::tensorlease, access == Access::read_only);
  }
  return callbacks::message_type(tensors, make_bytes(message.payload()));
}

}  // namespace

Message encode(nb::handle object, const Domain& domain, Sharing sharing, Loans* loans) {
  if (object.type().is(callbacks::message_type.get())) return encode_bare(object, domain);
  Cargo cargo(domain, sharing);
  // The reducer of a class that is written in Python may yet change the arrays.
  const bool names_last = PyDict_Check(object.ptr()) != 0 &&
                          PyType_HasFeature(Py_TYPE(object.ptr()), Py_TPFLAGS_HEAPTYPE) != 0;
  if (names_last) {
    cargo.expect_names();
  } else {
    name_arrays(object, cargo);
  }
  Writer out = start_payload(Route::walked);
  if (!write_walk(object, cargo, out)) {
    out = start_payload(Route::pickled);
    const bool may_lend = loans != nullptr && sharing == Sharing::in_place;
    nb::object sending =
        write_pickle(object, cargo, may_lend ? decode_name(loans->queue.name()) : nb::none(), out);
    if (may_lend) loans->sending = std::move(sending);
  }
  if (names_last) name_arrays(object, cargo);
  return finish(cargo, std::move(out));
}

nb::object decode(const Message& message, Access access) {
  Reader in{message.payload()};
  if (!in.rest.starts_with(magic)) return decode_bare(message, access);
  in.take(magic.size());
  const auto route = in.get<Route>();
  if (route != Route::walked && route != Route::pickled) in.fail();
  const std::string_view body = in.get_text();
  const std::vector<nb::object> arrays = manifest::read_arrays(message, in, access);
  return (route == Route::walked ? read_walk : read_pickle)(body, message, arrays);
}

}  // namespace tensorlease::python
