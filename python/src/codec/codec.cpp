// SPDX-License-Identifier: Apache-2.0
// The layout of a payload, and the choice between the two formats of its body.
#include "codec/codec.hpp"

#include "codec/pickle_format.hpp"
#include "codec/walk_format.hpp"
#include "guard.hpp"
#include "tensorlease/core/guard.hpp"

namespace tensorlease::python {

namespace {

constexpr std::string_view magic = "\x89TLP";

enum class Format : std::uint8_t { walk = 1, pickle = 2 };

// The format and the flags share the byte after the magic.
constexpr unsigned format_bits = 4;

Message finish(ArrayTable& table, Format format, unsigned flags, Writer body) {
  Writer header{std::string(magic)};
  header.put(static_cast<std::uint8_t>(static_cast<unsigned>(format) | flags << format_bits));
  header.put_size(body.bytes.size());
  body.bytes.insert(0, header.bytes);
  Message message;
  body.bytes += table.move_into(message);
  message.set_payload(std::move(body.bytes));
  return message;
}

// Copies a dict in one step, and calls no method of a subclass.
nb::object copy_items(nb::handle dict) {
  if (PyDict_CheckExact(dict.ptr())) return checked(PyDict_Copy(dict.ptr()));
  return nb::handle(&PyDict_Type)(checked(PyDict_Items(dict.ptr())));
}

// Calls `visit(key, value)` for each item. Python code that runs meanwhile may change the dict.
template <typename Visit>
void for_each_item(nb::handle dict, Visit visit) {
  const Py_ssize_t size = PyDict_Size(dict.ptr());
  // Without a GIL, another thread could move a key that has been visited to the end.
  const nb::object steady = is_free_threaded ? copy_items(dict) : nb::borrow(dict);
  for (DictItems items(steady); const auto item = items.next();) {
    visit(item->first, item->second);
    if (PyDict_Size(dict.ptr()) != size) {
      throw std::runtime_error("dictionary changed size while it was being sent");
    }
  }
}

// If `object` is a dict of any class, adds each array that it has under a string key, by that name.
void name_arrays(nb::handle object, ArrayTable& table) {
  if (PyDict_Check(object.ptr()) == 0) return;
  for_each_item(object, [&table](const nb::object& key, const nb::object& value) {
    if (!PyUnicode_CheckExact(key.ptr()) || !library_of(value)) return;
    if (const std::optional<std::string_view> name = utf8(key)) table.add(value, name);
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

// Encodes a `tensorlease.Message`, whose tensors and payload are sent without any framing.
Message encode_bare(nb::handle object, const Domain& domain, CopyBudget* budget) {
  ArrayTable table(domain, Sharing::copy, nullptr, budget);
  for_each_item(object, [&table](const nb::object& key, const nb::object& value) {
    if (PyUnicode_Check(key.ptr()) == 0) {
      throw nb::type_error(("the keys of a Message are strings, not " + type_name_of(key)).c_str());
    }
    const nb::object name =
        checked(PyUnicode_AsEncodedString(key.ptr(), "utf-8", "surrogateescape"));
    const nb::object array = library_of(value) ? value : callbacks::view_on_host(value);
    const std::optional<ArrayTable::Added> added = table.add(array, bytes_view(name));
    if (!added || added->is_bytes) {
      throw nb::type_error(("a Message maps strings to plain arrays, but its " + repr_of(key) +
                            " is a " + type_name_of(value) + " that needs pickling")
                               .c_str());
    }
  });
  Message message;
  message.set_payload(payload_of(object));
  table.move_into(message);
  return message;
}

nb::object decode_bare(const Message& message, Writability writability) {
  nb::dict tensors;
  for (const auto& [name, tensor] : message) {
    tensors[decode_name(name)] =
        make_array(tensor, Library::tensorlease, writability == Writability::read_only);
  }
  return callbacks::message_type(tensors, make_bytes(message.payload()));
}

}  // namespace

Message encode(nb::handle object, const Domain& domain, Sharing sharing, PendingTickets* tickets,
               Handover* handover, CopyBudget* budget) {
  if (object.type().is(callbacks::message_type.get())) return encode_bare(object, domain, budget);
  ArrayTable table(domain, sharing, handover, budget);
  // The reducer of a Python subclass of dict may still change its arrays, so they are named last.
  const bool has_names = sharing == Sharing::copy;
  const bool names_last = has_names && PyDict_Check(object.ptr()) != 0 &&
                          PyType_HasFeature(Py_TYPE(object.ptr()), Py_TPFLAGS_HEAPTYPE) != 0;
  if (names_last) {
    table.expect_names();
  } else if (has_names) {
    name_arrays(object, table);
  }
  Writer body;
  Format format = Format::walk;
  unsigned flags = 0;
  if (!write_walk(object, table, body)) {
    body = {};
    format = Format::pickle;
    const bool may_issue = tickets != nullptr && sharing == Sharing::in_place;
    const nb::object channel = may_issue ? decode_name(tickets->queue.name()) : nb::none();
    const nb::object context = write_pickle(object, table, channel, body);
    if (may_issue) tickets->send_context = context;
    flags = nb::cast<unsigned>(context.attr("flags"));
  }
  if (names_last) name_arrays(object, table);
  return finish(table, format, flags, std::move(body));
}

bool is_out_of_memory(const std::exception& error) {
  const auto* raised = dynamic_cast<const nb::python_error*>(&error);
  return raised == nullptr ? dynamic_cast<const OutOfMemory*>(&error) != nullptr
                           : raised->matches(callbacks::errors.get().attr("OutOfMemoryError"));
}

std::optional<Message> encode_within(CopyBudget budget, nb::handle object, const Domain& domain) {
  try {
    return encode(object, domain, Sharing::copy, nullptr, nullptr, &budget);
  } catch (const std::exception& error) {
    if (!budget.is_exceeded || !is_out_of_memory(error)) throw;
    return std::nullopt;
  }
}

nb::object decode(const Message& message, Writability writability) {
  if (writability == Writability::read_only && detail::has_used_guard()) prepare_guard_reports();
  Reader in{message.payload()};
  if (!in.rest.starts_with(magic)) return decode_bare(message, writability);
  in.take(magic.size());
  const auto format = static_cast<Format>(in.get<std::uint8_t>() % (1U << format_bits));
  if (format != Format::walk && format != Format::pickle) fail_malformed();
  const std::string_view body = in.get_text();
  const std::vector<nb::object> arrays = manifest::read_arrays(message, in, writability);
  return (format == Format::walk ? read_walk : read_pickle)(body, message, arrays);
}

unsigned flags_of(const Message& message) {
  const std::string_view payload = message.payload();
  if (!payload.starts_with(magic) || payload.size() == magic.size()) return 0;
  // Only a pickle has flags. Any other byte here may be part of a user's own payload.
  const unsigned byte = static_cast<std::uint8_t>(payload[magic.size()]);
  const bool is_pickle = static_cast<Format>(byte % (1U << format_bits)) == Format::pickle;
  return is_pickle ? byte >> format_bits : 0;
}

}  // namespace tensorlease::python
