// SPDX-License-Identifier: Apache-2.0
// tests/compatibility/pin wrote this from 0.1.0, commit 5669abf.
#include <tensorlease/dtype.hpp>

#include "checks.hpp"

void use_dtype_header() {
  using namespace tensorlease;
  {
    static_assert(sizeof(tensorlease::DType) > 0);
    using Code [[maybe_unused]] = tensorlease::DType::Code;
    static_assert(static_cast<int>(tensorlease::DType::Code::signed_int) == 0);
    static_assert(static_cast<int>(tensorlease::DType::Code::unsigned_int) == 1);
    static_assert(static_cast<int>(tensorlease::DType::Code::floating) == 2);
    static_assert(static_cast<int>(tensorlease::DType::Code::opaque_handle) == 3);
    static_assert(static_cast<int>(tensorlease::DType::Code::bfloat) == 4);
    static_assert(static_cast<int>(tensorlease::DType::Code::complex) == 5);
    static_assert(static_cast<int>(tensorlease::DType::Code::boolean) == 6);
    static_assert(static_cast<int>(tensorlease::DType::Code::float8_e3m4) == 7);
    static_assert(static_cast<int>(tensorlease::DType::Code::float8_e4m3) == 8);
    static_assert(static_cast<int>(tensorlease::DType::Code::float8_e4m3b11fnuz) == 9);
    static_assert(static_cast<int>(tensorlease::DType::Code::float8_e4m3fn) == 10);
    static_assert(static_cast<int>(tensorlease::DType::Code::float8_e4m3fnuz) == 11);
    static_assert(static_cast<int>(tensorlease::DType::Code::float8_e5m2) == 12);
    static_assert(static_cast<int>(tensorlease::DType::Code::float8_e5m2fnuz) == 13);
    static_assert(static_cast<int>(tensorlease::DType::Code::float8_e8m0fnu) == 14);
    static_assert(static_cast<int>(tensorlease::DType::Code::float6_e2m3fn) == 15);
    static_assert(static_cast<int>(tensorlease::DType::Code::float6_e3m2fn) == 16);
    static_assert(static_cast<int>(tensorlease::DType::Code::float4_e2m1fn) == 17);
    static_assert(std::is_same_v<decltype(tensorlease::DType::code), tensorlease::DType::Code>);
    static_assert(std::is_same_v<decltype(tensorlease::DType::bits), std::uint8_t>);
    static_assert(std::is_same_v<decltype(tensorlease::DType::lanes), std::uint16_t>);
    CALL((value<const tensorlease::DType&>().element_bits()), std::uint32_t);
    static_assert(noexcept(value<const tensorlease::DType&>().element_bits()));
    CALL((value<tensorlease::DType>() == value<tensorlease::DType>()), bool);
    static_assert(noexcept(value<tensorlease::DType>() == value<tensorlease::DType>()));
    (void)tensorlease::DType{value<tensorlease::DType::Code>(), value<std::uint8_t>(), value<std::uint16_t>()};
    (void)tensorlease::DType{.code = value<tensorlease::DType::Code>(), .bits = value<std::uint8_t>(), .lanes = value<std::uint16_t>()};
  }
  { constexpr const tensorlease::DType expected{DType::Code::boolean, 8};
    static_assert(std::is_same_v<decltype(tensorlease::boolean), decltype(expected)>);
    static_assert(tensorlease::boolean == expected); }
  { constexpr const tensorlease::DType expected{DType::Code::signed_int, 8};
    static_assert(std::is_same_v<decltype(tensorlease::int8), decltype(expected)>);
    static_assert(tensorlease::int8 == expected); }
  { constexpr const tensorlease::DType expected{DType::Code::signed_int, 16};
    static_assert(std::is_same_v<decltype(tensorlease::int16), decltype(expected)>);
    static_assert(tensorlease::int16 == expected); }
  { constexpr const tensorlease::DType expected{DType::Code::signed_int, 32};
    static_assert(std::is_same_v<decltype(tensorlease::int32), decltype(expected)>);
    static_assert(tensorlease::int32 == expected); }
  { constexpr const tensorlease::DType expected{DType::Code::signed_int, 64};
    static_assert(std::is_same_v<decltype(tensorlease::int64), decltype(expected)>);
    static_assert(tensorlease::int64 == expected); }
  { constexpr const tensorlease::DType expected{DType::Code::unsigned_int, 8};
    static_assert(std::is_same_v<decltype(tensorlease::uint8), decltype(expected)>);
    static_assert(tensorlease::uint8 == expected); }
  { constexpr const tensorlease::DType expected{DType::Code::unsigned_int, 16};
    static_assert(std::is_same_v<decltype(tensorlease::uint16), decltype(expected)>);
    static_assert(tensorlease::uint16 == expected); }
  { constexpr const tensorlease::DType expected{DType::Code::unsigned_int, 32};
    static_assert(std::is_same_v<decltype(tensorlease::uint32), decltype(expected)>);
    static_assert(tensorlease::uint32 == expected); }
  { constexpr const tensorlease::DType expected{DType::Code::unsigned_int, 64};
    static_assert(std::is_same_v<decltype(tensorlease::uint64), decltype(expected)>);
    static_assert(tensorlease::uint64 == expected); }
  { constexpr const tensorlease::DType expected{DType::Code::floating, 16};
    static_assert(std::is_same_v<decltype(tensorlease::float16), decltype(expected)>);
    static_assert(tensorlease::float16 == expected); }
  { constexpr const tensorlease::DType expected{DType::Code::floating, 32};
    static_assert(std::is_same_v<decltype(tensorlease::float32), decltype(expected)>);
    static_assert(tensorlease::float32 == expected); }
  { constexpr const tensorlease::DType expected{DType::Code::floating, 64};
    static_assert(std::is_same_v<decltype(tensorlease::float64), decltype(expected)>);
    static_assert(tensorlease::float64 == expected); }
  { constexpr const tensorlease::DType expected{DType::Code::bfloat, 16};
    static_assert(std::is_same_v<decltype(tensorlease::bfloat16), decltype(expected)>);
    static_assert(tensorlease::bfloat16 == expected); }
  { constexpr const tensorlease::DType expected{DType::Code::complex, 32};
    static_assert(std::is_same_v<decltype(tensorlease::complex32), decltype(expected)>);
    static_assert(tensorlease::complex32 == expected); }
  { constexpr const tensorlease::DType expected{DType::Code::complex, 64};
    static_assert(std::is_same_v<decltype(tensorlease::complex64), decltype(expected)>);
    static_assert(tensorlease::complex64 == expected); }
  { constexpr const tensorlease::DType expected{DType::Code::complex, 128};
    static_assert(std::is_same_v<decltype(tensorlease::complex128), decltype(expected)>);
    static_assert(tensorlease::complex128 == expected); }
  { constexpr const tensorlease::DType expected{DType::Code::float8_e3m4, 8};
    static_assert(std::is_same_v<decltype(tensorlease::float8_e3m4), decltype(expected)>);
    static_assert(tensorlease::float8_e3m4 == expected); }
  { constexpr const tensorlease::DType expected{DType::Code::float8_e4m3, 8};
    static_assert(std::is_same_v<decltype(tensorlease::float8_e4m3), decltype(expected)>);
    static_assert(tensorlease::float8_e4m3 == expected); }
  { constexpr const tensorlease::DType expected{DType::Code::float8_e4m3b11fnuz, 8};
    static_assert(std::is_same_v<decltype(tensorlease::float8_e4m3b11fnuz), decltype(expected)>);
    static_assert(tensorlease::float8_e4m3b11fnuz == expected); }
  { constexpr const tensorlease::DType expected{DType::Code::float8_e4m3fn, 8};
    static_assert(std::is_same_v<decltype(tensorlease::float8_e4m3fn), decltype(expected)>);
    static_assert(tensorlease::float8_e4m3fn == expected); }
  { constexpr const tensorlease::DType expected{DType::Code::float8_e4m3fnuz, 8};
    static_assert(std::is_same_v<decltype(tensorlease::float8_e4m3fnuz), decltype(expected)>);
    static_assert(tensorlease::float8_e4m3fnuz == expected); }
  { constexpr const tensorlease::DType expected{DType::Code::float8_e5m2, 8};
    static_assert(std::is_same_v<decltype(tensorlease::float8_e5m2), decltype(expected)>);
    static_assert(tensorlease::float8_e5m2 == expected); }
  { constexpr const tensorlease::DType expected{DType::Code::float8_e5m2fnuz, 8};
    static_assert(std::is_same_v<decltype(tensorlease::float8_e5m2fnuz), decltype(expected)>);
    static_assert(tensorlease::float8_e5m2fnuz == expected); }
  { constexpr const tensorlease::DType expected{DType::Code::float8_e8m0fnu, 8};
    static_assert(std::is_same_v<decltype(tensorlease::float8_e8m0fnu), decltype(expected)>);
    static_assert(tensorlease::float8_e8m0fnu == expected); }
  { constexpr const tensorlease::DType expected{DType::Code::float6_e2m3fn, 6};
    static_assert(std::is_same_v<decltype(tensorlease::float6_e2m3fn), decltype(expected)>);
    static_assert(tensorlease::float6_e2m3fn == expected); }
  { constexpr const tensorlease::DType expected{DType::Code::float6_e3m2fn, 6};
    static_assert(std::is_same_v<decltype(tensorlease::float6_e3m2fn), decltype(expected)>);
    static_assert(tensorlease::float6_e3m2fn == expected); }
  { constexpr const tensorlease::DType expected{DType::Code::float4_e2m1fn, 4};
    static_assert(std::is_same_v<decltype(tensorlease::float4_e2m1fn), decltype(expected)>);
    static_assert(tensorlease::float4_e2m1fn == expected); }
  CALL((tensorlease::to_string(value<tensorlease::DType>())), std::string);
  using tensorlease::dtype_of;
}
