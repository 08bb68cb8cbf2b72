// SPDX-License-Identifier: Apache-2.0
// Writing and reading the walk of an object.
#include "codec/walk_format.hpp"

#include "codec/manifest.hpp"

namespace tensorlease::python {

namespace {

enum class Tag : std::uint8_t {
  none,
  true_value,
  false_value,
  integer,
  real,
  text,
  bytes,
  list,
  tuple,
  dict,
  array,
  // As in pickle, `memoize` precedes an object that may occur again, and `memo_get` refers to it.
  memoize,
  memo_get,
  // A long value lies in a tensor of the message.
  long_text,
  long_bytes,
};

constexpr int max_depth = 32;
constexpr std::size_t largest_walk = 64 << 10;

// Writes a walk. Each function that returns a bool returns false if the object must be pickled.
class WalkWriter {
 public:
  WalkWriter(ArrayTable& table, Writer& out) noexcept : table_(table), out_(out) {}

  bool walk(PyObject* object, int depth = 0) {
    if (out_.bytes.size() > largest_walk) return false;
    const PyTypeObject* type = Py_TYPE(object);
    if (object == Py_None) return put(Tag::none);
    if (type == &PyBool_Type) return put(object == Py_True ? Tag::true_value : Tag::false_value);
    if (type == &PyFloat_Type) return put(Tag::real, PyFloat_AS_DOUBLE(object));
    if (type == &PyLong_Type) {
      int overflow = 0;
      const long long value = PyLong_AsLongLongAndOverflow(object, &overflow);
      out_.put(Tag::integer);
      out_.put_signed(value);
      return overflow == 0;
    }
    if (type == &PyUnicode_Type || type == &PyBytes_Type) return walk_memoized(object, depth);
    if (type == &PyDict_Type || type == &PyList_Type || type == &PyTuple_Type) {
      return depth < max_depth && walk_memoized(object, depth);
    }
    const std::optional<ArrayTable::Added> added = table_.add(nb::borrow(object));
    return added && !added->is_bytes && put_sized(Tag::array, added->index);
  }

  // Copies the long strings and bytes into tensors. This waits until the walk has succeeded,
  // because otherwise the pickler would copy them again.
  void copy_long_values() {
    for (const auto& [owner, bytes, index_at] : long_values_) {
      // The index is a varint that is padded to fill the bytes reserved for it.
      std::uint32_t index = table_.add_bytes(bytes);
      for (std::size_t at = 0; at < index_bytes; ++at, index >>= 7) {
        out_.bytes[index_at + at] =
            static_cast<char>((index & 0x7f) | (at + 1 < index_bytes ? 0x80 : 0));
      }
    }
  }

 private:
  static constexpr std::size_t index_bytes = 5;

  struct MemoEntry {
    nb::object object;
    bool is_complete;
  };
  struct LongValue {
    nb::object owner;
    std::string_view bytes;
    std::size_t index_at;
  };

  template <typename... Values>
  bool put(Values... values) {
    (out_.put(values), ...);
    return true;
  }

  bool put_sized(Tag tag, std::uint64_t size) {
    out_.put(tag);
    out_.put_size(size);
    return true;
  }

  bool walk_memoized(PyObject* object, int depth) {
    const bool may_repeat = Py_REFCNT(object) > 1;
    // Adding an array can run Python code, which may drop this object.
    nb::object kept = nb::borrow(object);
    if (!may_repeat) return walk_contents(object, depth);
    if (const std::optional<std::uint32_t> seen = by_object_.find(object)) {
      return memo_[*seen].is_complete && put_sized(Tag::memo_get, *seen);
    }
    const auto index = static_cast<std::uint32_t>(memo_.size());
    memo_.push_back({std::move(kept), false});
    by_object_.insert(object, index);
    if (!put(Tag::memoize) || !walk_contents(object, depth)) return false;
    memo_[index].is_complete = true;
    return true;
  }

  bool walk_contents(PyObject* object, int depth) {
    if (PyDict_CheckExact(object)) return walk_dict(object, depth);
    if (PyUnicode_CheckExact(object)) {
      const std::optional<std::string_view> text = utf8(object);
      return text && put_bytes(object, *text, Tag::text, Tag::long_text);
    }
    if (PyBytes_CheckExact(object)) {
      const auto size = static_cast<std::size_t>(PyBytes_GET_SIZE(object));
      return put_bytes(object, {PyBytes_AS_STRING(object), size}, Tag::bytes, Tag::long_bytes);
    }
    const Py_ssize_t size = PySequence_Fast_GET_SIZE(object);
    if (std::cmp_greater(size, largest_walk / 2)) return false;
    put_sized(PyList_CheckExact(object) ? Tag::list : Tag::tuple, size);
    for (Py_ssize_t index = 0; index < size; ++index) {
      if (!walk(PySequence_Fast_GET_ITEM(object, index), depth + 1) ||
          PySequence_Fast_GET_SIZE(object) != size) {
        return false;
      }
    }
    return true;
  }

  bool put_bytes(PyObject* owner, std::string_view bytes, Tag if_short, Tag if_long) {
    if (bytes.size() < ArrayTable::long_bytes) {
      out_.put(if_short);
      out_.put_text(bytes);
    } else {
      out_.put(if_long);
      long_values_.push_back({nb::borrow(owner), bytes, out_.bytes.size()});
      out_.bytes.append(index_bytes, '\0');
    }
    return true;
  }

  bool walk_dict(PyObject* dict, int depth) {
    const Py_ssize_t size = PyDict_GET_SIZE(dict);
    put_sized(Tag::dict, size);
    PyObject* key = nullptr;
    PyObject* value = nullptr;
    Py_ssize_t left = size;
    for (Py_ssize_t at = 0; PyDict_Next(dict, &at, &key, &value) != 0; --left) {
      // Walking a key of these types runs no Python code, so `value` is still alive afterwards.
      const bool is_plain_key = PyUnicode_CheckExact(key) || PyLong_CheckExact(key);
      if (!is_plain_key || !walk(key, depth + 1) || !walk(value, depth + 1) ||
          PyDict_GET_SIZE(dict) != size) {
        return false;
      }
    }
    return left == 0;
  }

  ArrayTable& table_;
  Writer& out_;
  PointerMap by_object_;
  boost::container::small_vector<MemoEntry, 8> memo_;
  std::vector<LongValue> long_values_;
};

class WalkReader {
 public:
  WalkReader(std::string_view body, const Message& message,
             std::span<const nb::object> arrays) noexcept
      : in_{body}, message_(message), arrays_(arrays) {}

  nb::object build_all() {
    nb::object object = build(0);
    if (!in_.rest.empty()) fail_malformed();
    return object;
  }

 private:
  nb::object build(int depth) {
    if (depth > 2 * max_depth + 2) fail_malformed();
    switch (const auto tag = in_.get<Tag>()) {
      case Tag::none:
        return nb::none();
      case Tag::true_value:
      case Tag::false_value:
        return nb::bool_(tag == Tag::true_value);
      case Tag::integer:
        return checked(PyLong_FromLongLong(in_.get_signed()));
      case Tag::real:
        return checked(PyFloat_FromDouble(in_.get<double>()));
      case Tag::text:
        return decode_name(in_.get_text());
      case Tag::long_text:
        return decode_name(get_long_value());
      case Tag::bytes:
        return make_bytes(in_.get_text());
      case Tag::long_bytes:
        return make_bytes(get_long_value());
      case Tag::list:
      case Tag::tuple:
        return build_sequence(tag, depth);
      case Tag::dict:
        return build_dict(depth);
      case Tag::array:
        return arrays_[in_.get_index(arrays_.size())];
      case Tag::memoize: {
        const std::size_t index = memo_.size();
        memo_.emplace_back();
        nb::object object = build(depth + 1);
        memo_[index] = object;
        return object;
      }
      case Tag::memo_get: {
        const nb::object& object = memo_[in_.get_index(memo_.size())];
        if (!object.is_valid()) fail_malformed();
        return object;
      }
    }
    fail_malformed();
  }

  std::string_view get_long_value() {
    const Tensor& row = manifest::read_byte_row(message_, in_);
    return {static_cast<const char*>(row.data()), row.nbytes()};
  }

  nb::object build_sequence(Tag tag, int depth) {
    const auto size = static_cast<Py_ssize_t>(in_.get_index(in_.rest.size() + 1));
    nb::object sequence = checked(tag == Tag::list ? PyList_New(size) : PyTuple_New(size));
    if (size == 0) return sequence;
    // Python code can reach whatever the garbage collector tracks, and must not find a null item.
    PyObject_GC_UnTrack(sequence.ptr());
    PyObject** items = PySequence_Fast_ITEMS(sequence.ptr());
    for (Py_ssize_t index = 0; index < size; ++index) {
      items[index] = build(depth + 1).release().ptr();
    }
    PyObject_GC_Track(sequence.ptr());
    return sequence;
  }

  nb::object build_dict(int depth) {
    nb::object dict = checked(PyDict_New());
    for (std::uint64_t left = in_.get_size(); left > 0; --left) {
      const nb::object key = build(depth + 1);
      if (!PyUnicode_CheckExact(key.ptr()) && !PyLong_CheckExact(key.ptr())) fail_malformed();
      const nb::object value = build(depth + 1);
      if (PyDict_SetItem(dict.ptr(), key.ptr(), value.ptr()) != 0) throw nb::python_error();
    }
    return dict;
  }

  Reader in_;
  const Message& message_;
  std::span<const nb::object> arrays_;
  boost::container::small_vector<nb::object, 8> memo_;
};

}  // namespace

bool write_walk(nb::handle object, ArrayTable& table, Writer& out) {
  WalkWriter writer(table, out);
  if (!writer.walk(object.ptr())) return false;
  writer.copy_long_values();
  return true;
}

nb::object read_walk(std::string_view body, const Message& message,
                     std::span<const nb::object> arrays) {
  return WalkReader(body, message, arrays).build_all();
}

}  // namespace tensorlease::python
