// SPDX-License-Identifier: Apache-2.0
//
// This file provides Fashion-MNIST to the tests. It shares no code with the loader's reader.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "feed.hpp"

namespace tensorlease::test {

/// The samples have one byte for each label, and 784 bytes for each image.
struct Samples {
  std::string images;
  std::string labels;
};

/// Returns the real "train" or "t10k" set, as the gzip program unpacks it.
Samples real_samples(const std::string& prefix);
/// Returns samples of seeded random bytes.
Samples random_samples(std::size_t count);

std::string idx_header(const std::vector<std::uint32_t>& sizes);
void write_file(const std::string& path, const std::string& bytes);
/// Writes the first `count` samples as two plain IDX files.
void write_samples(const std::string& folder, const std::string& prefix, const Samples& samples,
                   std::uint32_t count);

/// Receives a whole stream, and counts how often each sample came. Throws at the first label or
/// pixel that differs from `samples`.
std::vector<int> count_arrivals(fashion_mnist::BatchReceiver& batches, const Samples& samples);

}  // namespace tensorlease::test
