// SPDX-License-Identifier: Apache-2.0
// This file reads, writes and compares the samples that the examples' tests use.
#include "examples/data.hpp"

#include <cmath>
#include <fstream>
#include <random>
#include <stdexcept>

#include "examples/program.hpp"

namespace tensorlease::test {
namespace {

constexpr std::size_t pixels = 784;

std::string gunzip(const std::string& name) {
  const Program gzip({"gzip", "-dc", FASHION_MNIST_FOLDER "/" + name + ".gz"});
  if (gzip.wait() != 0) throw std::runtime_error(gzip.errors() + "Install dataset-fashion-mnist.");
  return gzip.output();
}

/// Undoes the normalisation, and compares the pixels to within a hundredth of one grey level.
bool same_image(const float* normalised, const char* stored) {
  for (std::size_t i = 0; i < pixels; ++i) {
    const double grey = (normalised[i] * 0.3530 + 0.2860) * 255;
    if (!(std::abs(grey - static_cast<unsigned char>(stored[i])) < 0.01)) return false;
  }
  return true;
}

}  // namespace

Samples real_samples(const std::string& prefix) {
  return {.images = gunzip(prefix + "-images-idx3-ubyte").substr(16),
          .labels = gunzip(prefix + "-labels-idx1-ubyte").substr(8)};
}

Samples random_samples(std::size_t count) {
  std::mt19937 random(count);
  Samples samples{.images = std::string(count * pixels, 0), .labels = std::string(count, 0)};
  for (char& pixel : samples.images) pixel = static_cast<char>(random());
  for (char& label : samples.labels) label = static_cast<char>(random() % 10);
  return samples;
}

std::string idx_header(const std::vector<std::uint32_t>& sizes) {
  std::string header{0, 0, 8, static_cast<char>(sizes.size())};
  for (const std::uint32_t size : sizes) {
    for (const int shift : {24, 16, 8, 0}) header += static_cast<char>(size >> shift);
  }
  return header;
}

void write_file(const std::string& path, const std::string& bytes) {
  if (!(std::ofstream(path) << bytes << std::flush)) throw std::runtime_error("writing " + path);
}

void write_samples(const std::string& folder, const std::string& prefix, const Samples& samples,
                   std::uint32_t count) {
  write_file(folder + "/" + prefix + "-images-idx3-ubyte",
             idx_header({count, 28, 28}) + samples.images.substr(0, count * pixels));
  write_file(folder + "/" + prefix + "-labels-idx1-ubyte",
             idx_header({count}) + samples.labels.substr(0, count));
}

std::vector<int> count_arrivals(fashion_mnist::BatchReceiver& batches, const Samples& samples) {
  std::vector<int> arrivals(samples.labels.size());
  while (const auto batch = batches.next()) {
    const std::int64_t size = batch->indices.numel();
    if (batch->images.shape() != Dims{size, 28, 28} || batch->labels.shape() != Dims{size}) {
      throw std::runtime_error("a batch has the wrong shape");
    }
    for (std::int64_t row = 0; row < size; ++row) {
      const std::int64_t index = batch->indices.data<std::int64_t>()[row];
      ++arrivals.at(index);
      if (static_cast<char>(batch->labels.data<std::uint8_t>()[row]) != samples.labels[index] ||
          !same_image(batch->images.data<float>() + row * pixels,
                      &samples.images[index * pixels])) {
        throw std::runtime_error("sample " + std::to_string(index) + " has changed");
      }
    }
  }
  return arrivals;
}

}  // namespace tensorlease::test
