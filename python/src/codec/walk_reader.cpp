// SPDX-License-Identifier: Apache-2.0
// Rebuilding an object from its walk, whose bytes may be anything.
#include "codec/instances.hpp"
#include "codec/manifest.hpp"
#include "codec/names.hpp"
#include "codec/numpy_scalars.hpp"
#include "codec/walk_format.hpp"
#include "codec/walk_tags.hpp"

namespace tensorlease::python {

namespace {

using walk_format::max_depth;
using walk_format::Tag;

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
      case Tag::numpy_scalar:
        return read_numpy_scalar(in_);
      case Tag::call:
      case Tag::with_attributes:
      case Tag::with_fields:
        return build_instance(tag, depth);
    }
    fail_malformed();
  }

  nb::object build_instance(Tag tag, int depth) {
    const nb::object type = build_class();
    const nb::object arguments = build_sequence(Tag::tuple, depth);
    if (tag == Tag::call) return checked(PyObject_Call(type.ptr(), arguments.ptr(), nullptr));
    nb::object instance = new_instance(type, arguments);
    if (tag == Tag::with_fields) {
      Values fields;
      for (std::uint64_t left = in_.get_size(); left > 0; --left) {
        fields.push_back(build(depth + 1));
      }
      set_fields(instance, fields);
    } else {
      const Attributes attributes = build_attributes(depth);
      set_attributes(instance, attributes, build_attributes(depth));
    }
    return instance;
  }

  nb::object build_class() {
    const std::size_t index = in_.get_index(classes_.size() + 1);
    if (index == classes_.size()) {
      const std::string_view module_name = in_.get_text();
      classes_.push_back(find_class(module_name, in_.get_text()));
    }
    return classes_[index];
  }

  Attributes build_attributes(int depth) {
    Attributes attributes;
    for (std::uint64_t left = in_.get_size(); left > 0; --left) {
      nb::object name = intern_name(in_.get_text());
      attributes.push_back({std::move(name), build(depth + 1)});
    }
    return attributes;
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
    const auto set_item = tag == Tag::list ? PyList_SetItem : PyTuple_SetItem;
    for (Py_ssize_t index = 0; index < size; ++index) {
      if (set_item(sequence.ptr(), index, build(depth + 1).release().ptr()) != 0)
        throw nb::python_error();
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
  boost::container::small_vector<nb::object, 4> classes_;
};

}  // namespace

nb::object read_walk(std::string_view body, const Message& message,
                     std::span<const nb::object> arrays) {
  return WalkReader(body, message, arrays).build_all();
}

}  // namespace tensorlease::python
