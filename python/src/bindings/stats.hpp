// SPDX-License-Identifier: Apache-2.0
// Converting the structs of statistics to Python's classes.
#pragma once

#include "objects.hpp"
#include "tensorlease/ipc/stats_fields.hpp"

namespace tensorlease::python {

/// Converts a struct of statistics, or one of its fields. A struct becomes the class of the same
/// name in `types`. Its fields are passed by name, so a class with other fields raises `TypeError`.
template <typename Value>
nb::object convert_stats(nb::handle types, const Value& value) {
  if constexpr (detail::StatsStruct<Value>) {
    nb::dict fields;
    detail::for_each_field(value, [&](const char* name, const auto& field) {
      fields[name] = convert_stats(types, field);
    });
    return types.attr(detail::struct_name(value))(**fields);
  } else if constexpr (std::is_enum_v<Value>) {
    return nb::str(detail::enum_name(value));
  } else if constexpr (std::is_same_v<Value, std::string>) {
    return decode_name(value);
  } else if constexpr (std::is_same_v<Value, std::uint64_t>) {
    return value == detail::no_limit ? nb::none() : nb::cast(value);
  } else if constexpr (std::is_integral_v<Value>) {
    return nb::cast(value);
  } else {
    nb::list items;
    for (const auto& item : value) items.append(convert_stats(types, item));
    return items;
  }
}

}  // namespace tensorlease::python
