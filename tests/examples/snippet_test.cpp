// SPDX-License-Identifier: Apache-2.0
//
// This test runs the API's introductory snippet, which is copied exactly between the clang-format
// marks.

// clang-format off
#include <tensorlease/tensorlease.hpp>     // find_package(tensorlease), tensorlease::tensorlease
// clang-format on

#include <sys/wait.h>
#include <unistd.h>

#include <cstdio>
#include <random>
#include <string>

namespace {

constexpr int last = 64 * 3 * 224 * 224 - 1;
bool trained = false;

void train(const float* images) { trained = images[0] == 1 && images[last] == 2; }

}  // namespace

// This macro keeps the snippet out of any real domain called "train", and out of other runs of this
// test.
// NOLINTNEXTLINE(readability-identifier-naming)
#define open(name) open((name) + std::to_string(std::random_device()()))

int main() {
  // clang-format off
auto domain = tensorlease::Domain::open("train");
auto queue  = domain.queue("batches", {.capacity = 8});
auto images = domain.empty({64, 3, 224, 224}, tensorlease::float32);
queue.send({{"images", images}});
  // clang-format on

  // These values are written after the send, so the receiver sees them only if nothing was copied.
  images.data<float>()[0] = 1;
  images.data<float>()[last] = 2;

  const pid_t child = fork();
  if (child == 0) {
    // clang-format off
if (auto message = queue.receive(5s))      // in another process
  train(message->at("images").data<float>());
    // clang-format on
    _exit(trained ? 0 : 1);
  }

  int status = -1;
  if (child > 0 && waitpid(child, &status, 0) == child && status == 0) return 0;
  std::fprintf(stderr, "the other process did not train on the images: wait status %d\n", status);
  return 1;
}
