// SPDX-License-Identifier: Apache-2.0
// Fills 20 batches in shared memory, and sends them without a copy.
#include <tensorlease/tensorlease.hpp>

#include <algorithm>

int main(int argc, char** argv) {
  auto domain = tensorlease::Domain::open(argc > 1 ? argv[1] : "example");
  auto queue = domain.queue("batches", {.capacity = 8, .senders = 1});
  for (int step = 0; step < 20; ++step) {
    auto images = domain.empty({64, 3, 32, 32}, tensorlease::float32);
    std::fill_n(images.data<float>(), images.numel(), step);
    queue.send({{"images", images}});  // This waits while 8 batches are unread.
  }
}
