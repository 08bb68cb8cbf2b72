// SPDX-License-Identifier: Apache-2.0
// `DType`, the type of a tensor's elements, and a constant for each named type.
#pragma once

#include <array>
#include <complex>
#include <cstdint>
#include <string>
#include <type_traits>

#include "tensorlease/export.hpp"

namespace tensorlease {

/// The type of a tensor's elements, with the same fields as DLPack's `DLDataType`. Elements
/// narrower than a byte are packed.
struct DType {
  /// The values of DLPack's `DLDataTypeCode`.
  enum class Code : std::uint8_t {
    signed_int = 0,
    unsigned_int = 1,
    floating = 2,
    opaque_handle = 3,
    bfloat = 4,
    complex = 5,
    boolean = 6,
    float8_e3m4 = 7,
    float8_e4m3 = 8,
    float8_e4m3b11fnuz = 9,
    float8_e4m3fn = 10,
    float8_e4m3fnuz = 11,
    float8_e5m2 = 12,
    float8_e5m2fnuz = 13,
    float8_e8m0fnu = 14,
    float6_e2m3fn = 15,
    float6_e3m2fn = 16,
    float4_e2m1fn = 17,
  };

  Code code = Code::unsigned_int;
  std::uint8_t bits = 8;
  std::uint16_t lanes = 1;

  [[nodiscard]] constexpr std::uint32_t element_bits() const noexcept {
    return std::uint32_t{bits} * lanes;
  }
  friend constexpr bool operator==(DType, DType) noexcept = default;
};

inline constexpr DType boolean{DType::Code::boolean, 8};
inline constexpr DType int8{DType::Code::signed_int, 8};
inline constexpr DType int16{DType::Code::signed_int, 16};
inline constexpr DType int32{DType::Code::signed_int, 32};
inline constexpr DType int64{DType::Code::signed_int, 64};
inline constexpr DType uint8{DType::Code::unsigned_int, 8};
inline constexpr DType uint16{DType::Code::unsigned_int, 16};
inline constexpr DType uint32{DType::Code::unsigned_int, 32};
inline constexpr DType uint64{DType::Code::unsigned_int, 64};
inline constexpr DType float16{DType::Code::floating, 16};
inline constexpr DType float32{DType::Code::floating, 32};
inline constexpr DType float64{DType::Code::floating, 64};
inline constexpr DType bfloat16{DType::Code::bfloat, 16};
inline constexpr DType complex32{DType::Code::complex, 32};
inline constexpr DType complex64{DType::Code::complex, 64};
inline constexpr DType complex128{DType::Code::complex, 128};
inline constexpr DType float8_e3m4{DType::Code::float8_e3m4, 8};
inline constexpr DType float8_e4m3{DType::Code::float8_e4m3, 8};
inline constexpr DType float8_e4m3b11fnuz{DType::Code::float8_e4m3b11fnuz, 8};
inline constexpr DType float8_e4m3fn{DType::Code::float8_e4m3fn, 8};
inline constexpr DType float8_e4m3fnuz{DType::Code::float8_e4m3fnuz, 8};
inline constexpr DType float8_e5m2{DType::Code::float8_e5m2, 8};
inline constexpr DType float8_e5m2fnuz{DType::Code::float8_e5m2fnuz, 8};
inline constexpr DType float8_e8m0fnu{DType::Code::float8_e8m0fnu, 8};
inline constexpr DType float6_e2m3fn{DType::Code::float6_e2m3fn, 6};
inline constexpr DType float6_e3m2fn{DType::Code::float6_e3m2fn, 6};
inline constexpr DType float4_e2m1fn{DType::Code::float4_e2m1fn, 4};

namespace detail {

/// The dtypes that share one `DType::Code`.
struct DTypeFamily {
  const char* name;
  std::uint8_t fixed_bits;  ///< This is 0 if the width varies and is appended to the name.
};

/// The family of each code, in the order of the codes. To add a dtype, add its code and its
/// constant above, and its family here.
inline constexpr auto dtype_families = std::to_array<DTypeFamily>({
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
});

}  // namespace detail

/// Returns the name of a dtype, such as "float32", or "float4_e2m1fn_x2" if it has two lanes.
TENSORLEASE_API std::string to_string(DType dtype);

/// Returns the dtype of a C++ type: bool, an integer, float, double, or a `std::complex` of float
/// or double.
template <typename T>
constexpr DType dtype_of() noexcept {
  using Plain = std::remove_cv_t<T>;
  constexpr auto bits = static_cast<std::uint8_t>(sizeof(Plain) * 8);
  if constexpr (std::is_same_v<Plain, bool>) {
    return boolean;
  } else if constexpr (std::is_integral_v<Plain>) {
    return {std::is_signed_v<Plain> ? DType::Code::signed_int : DType::Code::unsigned_int, bits};
  } else if constexpr (std::is_same_v<Plain, float> || std::is_same_v<Plain, double>) {
    return {DType::Code::floating, bits};
  } else {
    static_assert(
        std::is_same_v<Plain, std::complex<float>> || std::is_same_v<Plain, std::complex<double>>,
        "this type has no dtype: cast the untyped data() instead");
    return {DType::Code::complex, bits};
  }
}

}  // namespace tensorlease
