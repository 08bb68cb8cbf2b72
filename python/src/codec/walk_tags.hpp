// SPDX-License-Identifier: Apache-2.0
// The tags of a walk, which its writer and its reader share.
#pragma once

#include <cstdint>

namespace tensorlease::python::walk_format {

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
  numpy_scalar,
  // Each of these three begins with a class and a counted list of arguments. `call` calls the
  // class, and the others call its `__new__`. `with_attributes` goes on with the counted names and
  // values of the instance's dict, and those of its slots. `with_fields` goes on with a counted
  // list. Classes are numbered from zero. The names of its module and of itself follow a new
  // number.
  call,
  with_attributes,
  with_fields,
};

constexpr int max_depth = 32;

}  // namespace tensorlease::python::walk_format
