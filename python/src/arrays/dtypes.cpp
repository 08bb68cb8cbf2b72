// SPDX-License-Identifier: Apache-2.0
// The names and the buffer formats of dtypes. The names themselves come from core's `to_string`.
#include <array>
#include <bit>

#include "arrays/arrays.hpp"
#include "tensorlease/core/shape.hpp"
#include "type_info.hpp"

namespace tensorlease::python {

namespace {

struct BufferFormat {
  DType dtype;
  const char* format;
};

// The most common dtypes come first. A dtype with two formats is exported with the first.
constexpr std::array<BufferFormat, 16> buffer_formats{{
    {float32, "f"},
    {int64, "l"},
    {uint8, "B"},
    {float64, "d"},
    {int32, "i"},
    {boolean, "?"},
    {float16, "e"},
    {int8, "b"},
    {int16, "h"},
    {uint16, "H"},
    {uint32, "I"},
    {uint64, "L"},
    {complex64, "Zf"},
    {complex128, "Zd"},
    {int64, "q"},
    {uint64, "Q"},
}};
static_assert(sizeof(long) == sizeof(std::int64_t), "the formats 'l' and 'L' must be 64 bits");

// Asking numpy for a name takes microseconds. There are few keys, so the cache is never emptied.
struct ParsedDtypes {
  nb::dict by_argument;
};

// Returns the code, the bits and the library of a dtype argument, a byte each, as one Python int.
nb::object look_up_dtype(nb::handle argument) {
  const nb::object parsed = callbacks::parse_dtype(argument);
  const std::string name(utf8(nb::object(parsed[0])).value_or(""));
  for (int key = 0; key <= UINT16_MAX; ++key) {
    const DType dtype{static_cast<DType::Code>(key >> 8), static_cast<std::uint8_t>(key)};
    if (is_named(dtype) && to_string(dtype) == name) return nb::int_(key << 8) | parsed[1];
  }
  throw nb::value_error(("unsupported dtype " + repr_of(argument)).c_str());
}

}  // namespace

const char* buffer_format_of(DType dtype) noexcept {
  const auto* found = std::ranges::find(buffer_formats, dtype, &BufferFormat::dtype);
  return found == buffer_formats.end() ? nullptr : found->format;
}

std::optional<DType> dtype_of_buffer_format(std::string_view format) noexcept {
  constexpr char native_order = std::endian::native == std::endian::little ? '<' : '>';
  if (format.starts_with('@') || format.starts_with(native_order)) format.remove_prefix(1);
  const auto* found = std::ranges::find(buffer_formats, format, &BufferFormat::format);
  return found == buffer_formats.end() ? std::nullopt : std::optional(found->dtype);
}

// Each code after `boolean` is one dtype of a fixed width, so core's table is enough for those.
bool is_named(DType dtype) noexcept {
  if (dtype.code > DType::Code::boolean) return dtype.lanes == 1 && detail::is_valid(dtype);
  return buffer_format_of(dtype) != nullptr || dtype == bfloat16 || dtype == complex32;
}

DTypeArgument parse_dtype(nb::handle dtype) {
  const nb::handle cache = load_once<ParsedDtypes>().by_argument;
  const nb::tuple key = nb::make_tuple(dtype.type(), dtype);
  // An argument of any other type may have no hash, and is not cached.
  const std::string_view type_name = immutable_type_name(dtype.type());
  const bool is_cached = PyUnicode_CheckExact(dtype.ptr()) || PyType_CheckExact(dtype.ptr()) ||
                         type_name.starts_with("torch.") || type_name.starts_with("numpy.dtype");
  nb::object entry = is_cached ? dict_item(cache, key) : nb::object();
  if (!entry.is_valid()) {
    entry = look_up_dtype(dtype);
    if (is_cached) cache[key] = entry;
  }
  const long bytes = PyLong_AsLong(entry.ptr());
  return {{static_cast<DType::Code>(bytes >> 16), static_cast<std::uint8_t>(bytes >> 8)},
          static_cast<Library>(bytes & 0xff)};
}

}  // namespace tensorlease::python
