// SPDX-License-Identifier: Apache-2.0
#include <tensorlease/tensorlease.hpp>

#include <iostream>

int main(int argc, char** argv) {
  auto domain = tensorlease::Domain::open(argc > 1 ? argv[1] : "example");
  auto queue = domain.queue("batches", {.capacity = 8, .senders = 1});
  while (auto message = queue.receive()) {  // until the producer ends, even by SIGKILL
    const auto& images = message->at("images");
    std::cout << images.nbytes() << " bytes of " << images.data<float>()[0] << '\n';
  }  // dropping a message frees its memory for the next batch
}
