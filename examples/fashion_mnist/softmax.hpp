// SPDX-License-Identifier: Apache-2.0
//
// Declares the model that the trainer fits.
#pragma once

#include <array>
#include <cstdint>

#include "dataset.hpp"
#include "feed.hpp"

namespace fashion_mnist {

/// This multinomial logistic regression reads each batch where the loader wrote it.
class SoftmaxClassifier {
 public:
  /// Takes one step of gradient descent, and returns the sum of the batch's cross-entropies.
  double fit(const Batch& batch, float learning_rate);
  [[nodiscard]] std::int64_t count_correct(const Batch& batch) const;

 private:
  using Scores = std::array<float, classes>;
  [[nodiscard]] Scores logits(const float* image) const;

  std::array<std::array<float, pixels>, classes> weights_{};
  Scores biases_{};
};

}  // namespace fashion_mnist
