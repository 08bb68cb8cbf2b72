// SPDX-License-Identifier: Apache-2.0
// Writing the walk of an object.
#include "codec/instances.hpp"
#include "codec/numpy_scalars.hpp"
#include "codec/walk_format.hpp"
#include "codec/walk_tags.hpp"

namespace tensorlease::python {

namespace {

using walk_format::max_depth;
using walk_format::Tag;

constexpr std::size_t largest_walk = 64 << 10;
// A message's classes are searched one by one.
constexpr std::size_t most_classes = 64;

// Writes a walk. Each function that returns a bool returns false if the object must be pickled.
class WalkWriter {
 public:
  WalkWriter(ArrayTable& table, Writer& out) noexcept : table_(table), out_(out) {}

  // `kept` is this writer's only reference to the object, unless the object has been met before.
  bool walk(const nb::object& kept, int depth = 0) {
    PyObject* object = kept.ptr();
    if (out_.bytes.size() > largest_walk) return false;
    const PyTypeObject* type = Py_TYPE(object);
    if (object == Py_None) return put(Tag::none);
    if (type == &PyBool_Type) return put(object == Py_True ? Tag::true_value : Tag::false_value);
    if (type == &PyFloat_Type) return put(Tag::real, PyFloat_AsDouble(object));
    if (type == &PyLong_Type) {
      int overflow = 0;
      const long long value = PyLong_AsLongLongAndOverflow(object, &overflow);
      out_.put(Tag::integer);
      out_.put_signed(value);
      return overflow == 0;
    }
    // Without a GIL, a count of references that is read while it changes can be too low.
    const bool may_repeat = is_free_threaded || Py_REFCNT(object) > 2;
    const bool is_string = type == &PyUnicode_Type || type == &PyBytes_Type;
    if (is_string || type == &PyDict_Type || type == &PyList_Type || type == &PyTuple_Type) {
      return (is_string || depth < max_depth) &&
             memoized(object, may_repeat, [&] { return walk_contents(object, depth); });
    }
    if (library_of(kept)) {
      const std::optional<ArrayTable::Added> added = table_.add(kept);
      return added && !added->is_bytes && put_sized(Tag::array, added->index);
    }
    return depth < max_depth &&
           memoized(object, may_repeat, [&] { return walk_instance(kept, depth); });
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
  // What this message has learnt of a class.
  struct KnownClass {
    nb::object type;
    std::optional<std::uint8_t> scalar_code = {};
    ClassPlan plan = {};
    std::optional<std::uint32_t> number = {};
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

  // Calls `write` for the first occurrence of an object, and refers to that at each later one.
  template <typename Write>
  bool memoized(PyObject* object, bool may_repeat, const Write& write) {
    if (!may_repeat) return write();
    if (const std::optional<std::uint32_t> seen = by_object_.find(object)) {
      return memo_[*seen].is_complete && put_sized(Tag::memo_get, *seen);
    }
    const auto index = static_cast<std::uint32_t>(memo_.size());
    memo_.push_back({nb::borrow(object), false});
    by_object_.insert(object, index);
    if (!put(Tag::memoize) || !write()) return false;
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
      return put_bytes(object, bytes_view(object), Tag::bytes, Tag::long_bytes);
    }
    const bool is_list = PyList_CheckExact(object);
    const auto size_of = is_list ? PyList_Size : PyTuple_Size;
    const Py_ssize_t size = size_of(object);
    if (std::cmp_greater(size, largest_walk / 2)) return false;
    put_sized(is_list ? Tag::list : Tag::tuple, size);
    for (Py_ssize_t index = 0; index < size; ++index) {
      const nb::object item =
          is_list ? list_item(object, index) : nb::borrow(PyTuple_GetItem(object, index));
      if (!item.is_valid() || !walk(item, depth + 1)) return false;
    }
    return size_of(object) == size;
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
    const Py_ssize_t size = PyDict_Size(dict);
    put_sized(Tag::dict, size);
    Py_ssize_t left = size;
    for (DictItems items(dict); const auto item = items.next(); --left) {
      const auto& [key, value] = *item;
      const bool is_plain_key = PyUnicode_CheckExact(key.ptr()) || PyLong_CheckExact(key.ptr());
      if (!is_plain_key || !walk(key, depth + 1) || !walk(value, depth + 1) ||
          PyDict_Size(dict) != size) {
        return false;
      }
    }
    return left == 0;
  }

  // The result is valid until the next call.
  KnownClass& examine(nb::handle type) {
    for (KnownClass& known : classes_) {
      if (known.type.is(type)) return known;
    }
    KnownClass known{nb::borrow(type)};
    const bool is_left_to_program =
        classes_.size() == most_classes || has_registered_reducer(type) ||
        (table_.sharing() != Sharing::copy && is_forking_pickler_replaced());
    if (!is_left_to_program) {
      known.scalar_code = numpy_scalar_code(type);
      if (!known.scalar_code) known.plan = plan_class(type);
    }
    return classes_.emplace_back(std::move(known));
  }

  bool walk_instance(nb::handle instance, int depth) {
    KnownClass& known = examine(instance.type());
    if (known.scalar_code) {
      out_.put(Tag::numpy_scalar);
      write_numpy_scalar(instance, *known.scalar_code, out_);
      return true;
    }
    const Pickling pickling = known.plan.pickling;
    InstanceParts parts;
    if (pickling == Pickling::other || !take_apart(instance, known.plan, parts)) return false;
    const Tag tag = pickling == Pickling::call     ? Tag::call
                    : pickling == Pickling::fields ? Tag::with_fields
                                                   : Tag::with_attributes;
    if (!put(tag) || !put_class(known) || !walk_values(parts.arguments, depth)) return false;
    if (tag == Tag::call) return true;
    if (tag == Tag::with_fields) return walk_values(parts.fields, depth);
    return walk_attributes(parts.attributes, depth) && walk_attributes(parts.slots, depth);
  }

  bool put_class(KnownClass& known) {
    const bool is_new = !known.number;
    if (is_new) known.number = named_classes_++;
    out_.put_size(known.number.value_or(0));
    return !is_new || (put_name(known.plan.module_name) && put_name(known.plan.qualified_name));
  }

  bool put_name(nb::handle name) {
    const std::optional<std::string_view> text = utf8(name);
    if (text) out_.put_text(*text);
    return text.has_value();
  }

  bool walk_values(const Values& values, int depth) {
    out_.put_size(values.size());
    return std::ranges::all_of(values,
                               [&](const nb::object& value) { return walk(value, depth + 1); });
  }

  bool walk_attributes(const Attributes& attributes, int depth) {
    out_.put_size(attributes.size());
    return std::ranges::all_of(attributes, [&](const Attribute& attribute) {
      return put_name(attribute.name) && walk(attribute.value, depth + 1);
    });
  }

  ArrayTable& table_;
  Writer& out_;
  PointerMap by_object_;
  boost::container::small_vector<MemoEntry, 8> memo_;
  boost::container::small_vector<KnownClass, 4> classes_;
  std::uint32_t named_classes_ = 0;
  std::vector<LongValue> long_values_;
};

}  // namespace

bool write_walk(nb::handle object, ArrayTable& table, Writer& out) {
  WalkWriter writer(table, out);
  if (!writer.walk(nb::borrow(object))) return false;
  writer.copy_long_values();
  return true;
}

}  // namespace tensorlease::python
