// SPDX-License-Identifier: Apache-2.0
//
// Implements the classifier's gradient descent and its predictions.
#include "softmax.hpp"

#include <algorithm>
#include <cmath>
#include <vector>

namespace fashion_mnist {

SoftmaxClassifier::Scores SoftmaxClassifier::logits(const float* image) const {
  Scores scores = biases_;
  for (std::int64_t label = 0; label < classes; ++label) {
    const float* weights = weights_[label].data();
    float sum = 0;
#pragma omp simd reduction(+ : sum) simdlen(16)
    for (std::int64_t pixel = 0; pixel < pixels; ++pixel) sum += weights[pixel] * image[pixel];
    scores[label] += sum;
  }
  return scores;
}

double SoftmaxClassifier::fit(const Batch& batch, float learning_rate) {
  const auto* images = batch.images.data<const float>();
  const auto* labels = batch.labels.data<const std::uint8_t>();
  const std::int64_t size = batch.labels.numel();

  // The gradient of a sample's loss by its logits is the probabilities, less 1 for the true class.
  std::vector<Scores> gradients(size);
  double loss = 0;
  for (std::int64_t sample = 0; sample < size; ++sample) {
    Scores& scores = gradients[sample] = logits(images + sample * pixels);
    const float largest = *std::max_element(scores.begin(), scores.end());
    const float true_logit = scores[labels[sample]] - largest;
    float sum = 0;
    for (float& score : scores) sum += score = std::exp(score - largest);
    for (float& score : scores) score /= sum;
    scores[labels[sample]] -= 1;
    loss += std::log(sum) - true_logit;
  }

  for (std::int64_t sample = 0; sample < size; ++sample) {
    const float* image = images + sample * pixels;
    for (std::int64_t label = 0; label < classes; ++label) {
      const float step = learning_rate * gradients[sample][label] / static_cast<float>(size);
      float* weights = weights_[label].data();
#pragma omp simd simdlen(16)
      for (std::int64_t pixel = 0; pixel < pixels; ++pixel) weights[pixel] -= step * image[pixel];
      biases_[label] -= step;
    }
  }
  return loss;
}

std::int64_t SoftmaxClassifier::count_correct(const Batch& batch) const {
  const auto* images = batch.images.data<const float>();
  const auto* labels = batch.labels.data<const std::uint8_t>();
  std::int64_t correct = 0;
  for (std::int64_t sample = 0; sample < batch.labels.numel(); ++sample) {
    const Scores scores = logits(images + sample * pixels);
    if (std::max_element(scores.begin(), scores.end()) == &scores[labels[sample]]) ++correct;
  }
  return correct;
}

}  // namespace fashion_mnist
