// SPDX-License-Identifier: Apache-2.0
//
// Declares the reader of the Fashion-MNIST files.
#pragma once

#include <cstdint>
#include <filesystem>
#include <string>
#include <vector>

namespace fashion_mnist {

inline constexpr std::int64_t side = 28;
inline constexpr std::int64_t pixels = side * side;
inline constexpr std::int64_t classes = 10;

/// A split is the training set or the test set, as the files store it.
struct Split {
  std::vector<std::uint8_t> images;  ///< `pixels` bytes for each label
  std::vector<std::uint8_t> labels;  ///< each label is below `classes`
};

/// Reads PREFIX-images-idx3-ubyte and PREFIX-labels-idx1-ubyte, each with or without ".gz". Throws
/// `std::runtime_error`, naming the file and its fault.
Split read_split(const std::filesystem::path& folder, const std::string& prefix);

}  // namespace fashion_mnist
