// SPDX-License-Identifier: Apache-2.0
// Receives batches until the producer ends, even by SIGKILL.
#include <tensorlease/tensorlease.hpp>

#include <iostream>

int main(int argc, char** argv) {
  auto domain = tensorlease::Domain::open(argc > 1 ? argv[1] : "example");
  auto queue = domain.queue("batches", {.capacity = 8, .senders = 1});
  while (auto message = queue.receive()) {
    const auto& images = message->at("images");
    std::cout << images.nbytes() << " bytes of " << images.data<float>()[0] << '\n';
  }  // Dropping a message frees its memory for the next batch.
}
