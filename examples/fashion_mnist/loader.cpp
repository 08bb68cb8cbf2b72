// SPDX-License-Identifier: Apache-2.0
//
// A loader reads Fashion-MNIST, and normalises its share of the batches into shared memory.
#include <tensorlease/tensorlease.hpp>

#include <algorithm>
#include <cstdio>
#include <numeric>
#include <random>
#include <span>
#include <vector>

#include "dataset.hpp"
#include "feed.hpp"
#include "report_error.hpp"

namespace fashion_mnist {
namespace {

/// Gives the training set's pixels mean 0 and standard deviation 1.
float normalise(std::uint8_t pixel) {
  constexpr float mean = 0.2860F * 255;
  constexpr float scale = 1 / (0.3530F * 255);
  return (static_cast<float>(pixel) - mean) * scale;
}

Batch make_batch(const tensorlease::Domain& domain, const Split& split,
                 std::span<const std::int64_t> indices) {
  const std::int64_t size = std::ssize(indices);
  Batch batch{.images = domain.empty({size, side, side}, tensorlease::float32),
              .labels = domain.empty({size}, tensorlease::uint8),
              .indices = domain.copy(indices.data(), {size}, tensorlease::int64)};
  auto* images = batch.images.data<float>();
  auto* labels = batch.labels.data<std::uint8_t>();
  for (const std::int64_t index : indices) {
    const std::uint8_t* image = &split.images[index * pixels];
    images = std::transform(image, image + pixels, images, normalise);
    *labels++ = split.labels[index];
  }
  return batch;
}

void send_share(const tensorlease::Domain& domain, const Job& job, const tensorlease::Queue& queue,
                const Split& split, std::int64_t epochs) {
  const std::int64_t samples = std::ssize(split.labels);
  const std::int64_t size = job.plan.batch_size;
  std::vector<std::int64_t> order(samples);
  std::iota(order.begin(), order.end(), 0);
  // All loaders shuffle in the same way and take turns at the batches, so no sample is sent twice.
  std::mt19937 random;
  for (std::int64_t epoch = 0; epoch < epochs; ++epoch) {
    std::shuffle(order.begin(), order.end(), random);
    for (auto start = job.share * size; start < samples; start += job.plan.loaders * size) {
      const auto indices = std::span(order).subspan(start, std::min(size, samples - start));
      job.send(queue, make_batch(domain, split, indices), samples * epochs);
    }
  }
  queue.finish_sending();
}

void load(const char* domain_name, const char* folder) {
  const Split test = read_split(folder, "t10k");
  const Split train = read_split(folder, "train");

  const auto domain = tensorlease::Domain::open(domain_name);
  const Job job = Job::take(domain);
  send_share(domain, job, job.test, test, 1);
  send_share(domain, job, job.train, train, job.plan.epochs);
}

}  // namespace
}  // namespace fashion_mnist

int main(int argc, char** argv) try {
  if (argc != 3) {
    std::fputs(
        "Usage: fashion_mnist_loader DOMAIN FOLDER\n"
        "Sends the Fashion-MNIST files in FOLDER to the fashion_mnist_trainer in DOMAIN.\n",
        stderr);
    return 2;
  }
  fashion_mnist::load(argv[1], argv[2]);
} catch (const std::exception& error) {
  return fashion_mnist::report_error("loader", error);
}
