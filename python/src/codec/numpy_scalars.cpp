// SPDX-License-Identifier: Apache-2.0
// Numpy's scalars. In the binary interface of numpy 1 and 2, the value follows the object's header.
#include "codec/numpy_scalars.hpp"

#include <vector>

#include "type_info.hpp"

namespace tensorlease::python {

namespace {

static_assert(sizeof(PyObject) % alignof(long double) == 0);

constexpr std::uint8_t boolean_code = 0;

struct ScalarType {
  nb::handle sent;
  nb::handle unpickled;
  std::size_t size;
};

struct ScalarTypes {
  ScalarTypes() {
    for (const nb::handle row : callbacks::numpy_scalar_types.get()) {
      const ScalarType type{row[0].ptr(), row[1].ptr(), nb::cast<std::size_t>(row[2])};
      if (std::cmp_less(basic_size(type.unpickled), sizeof(PyObject) + type.size)) {
        throw nb::import_error("this version of tensorlease knows numpy 1 and 2 only");
      }
      by_code.push_back(type);
    }
  }

  std::vector<ScalarType> by_code;
  // Numpy has only these two booleans.
  nb::object false_value = callbacks::numpy_booleans.get()[0];
  nb::object true_value = callbacks::numpy_booleans.get()[1];
};

char* value_of(nb::handle scalar) noexcept {
  return reinterpret_cast<char*>(scalar.ptr()) + sizeof(PyObject);
}

}  // namespace

std::optional<std::uint8_t> numpy_scalar_code(nb::handle type) {
  if (!immutable_type_name(type).starts_with("numpy.")) return std::nullopt;
  const std::vector<ScalarType>& types = load_once<ScalarTypes>().by_code;
  for (std::size_t code = 0; code < types.size(); ++code) {
    if (types[code].sent.is(type)) return static_cast<std::uint8_t>(code);
  }
  return std::nullopt;
}

void write_numpy_scalar(nb::handle scalar, std::uint8_t code, Writer& out) {
  out.put(code);
  out.bytes.append(value_of(scalar), load_once<ScalarTypes>().by_code[code].size);
}

nb::object read_numpy_scalar(Reader& in) {
  const auto& types = load_once<ScalarTypes>();
  const std::size_t code = in.get_index(types.by_code.size());
  const ScalarType& type = types.by_code[code];
  const std::string_view value = in.take(type.size);
  if (code == boolean_code) return value[0] == 0 ? types.false_value : types.true_value;
  nb::object scalar =
      checked(slot_of<allocfunc>(type.unpickled, Py_tp_alloc)(as_type(type.unpickled), 0));
  value.copy(value_of(scalar), value.size());
  return scalar;
}

}  // namespace tensorlease::python
