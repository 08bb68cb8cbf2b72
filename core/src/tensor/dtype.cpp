// SPDX-License-Identifier: Apache-2.0
#include "tensorlease/dtype.hpp"

#include <array>
#include <string_view>

#include "tensorlease/core/shape.hpp"
#include "tensorlease/core/text.hpp"

namespace tensorlease {

namespace {

struct Family {
  std::string_view name;
  std::uint8_t only_bits;  // 0 if the width is a part of the name
};

constexpr std::array<Family, 18> families{{
    {"int", 0},
    {"uint", 0},
    {"float", 0},
    {"opaque", 0},
    {"bfloat", 0},
    {"complex", 0},
    {"bool", 8},
    {"float8_e3m4", 8},
    {"float8_e4m3", 8},
    {"float8_e4m3b11fnuz", 8},
    {"float8_e4m3fn", 8},
    {"float8_e4m3fnuz", 8},
    {"float8_e5m2", 8},
    {"float8_e5m2fnuz", 8},
    {"float8_e8m0fnu", 8},
    {"float6_e2m3fn", 6},
    {"float6_e3m2fn", 6},
    {"float4_e2m1fn", 4},
}};

}  // namespace

bool detail::is_valid(DType dtype) noexcept {
  const auto code = static_cast<std::size_t>(dtype.code);
  return code < families.size() && dtype.element_bits() != 0 &&
         (families[code].only_bits == 0 || families[code].only_bits == dtype.bits);
}

std::string to_string(DType dtype) {
  using detail::cat;
  const auto code = static_cast<std::size_t>(dtype.code);
  if (!detail::is_valid(dtype)) {
    return cat("(code ", code, ", ", dtype.bits, " bits, ", dtype.lanes, " lanes)");
  }
  std::string name(families[code].name);
  if (families[code].only_bits == 0) name += std::to_string(dtype.bits);
  return dtype.lanes == 1 ? name : cat(name, "_x", dtype.lanes);
}

}  // namespace tensorlease
