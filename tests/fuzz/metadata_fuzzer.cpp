// SPDX-License-Identifier: Apache-2.0
// Fuzzes a message's metadata. Every accepted tensor must lie within its storage.
#include <unistd.h>

#include "fuzz.hpp"
#include "message/metadata.hpp"
#include "tensorlease/tensorlease.hpp"

namespace tensorlease::fuzz {

namespace {

const Domain& domain() {
  static const Domain opened = Domain::open("fuzz-" + std::to_string(getpid()));
  return opened;
}

}  // namespace

void test_one(std::string_view input) {
  std::vector<Storage> storages{domain().allocate(960), domain().allocate(0)};
  static detail::MetadataDecoder decoder;
  Message message;
  try {
    decoder.decode(input, storages, message);
  } catch (const InvalidArgument&) {
    return;
  }
  for (const auto& [name, tensor] : message) {
    require_within_storage(tensor);
    proto::TensorMeta encoded;
    detail::encode_view(tensor, encoded);
    const Tensor again = detail::decode_view(encoded, tensor.storage());
    require(again.dtype() == tensor.dtype() && again.shape() == tensor.shape() &&
                again.strides() == tensor.strides() && again.data() == tensor.data(),
            "a view survives being sent on");
    if (tensor.nbytes() <= 4096) {
      require(domain().copy(tensor).nbytes() == tensor.nbytes(), "a view can be copied");
    }
  }
}

std::vector<std::string> seeds() {
  const Storage storage = domain().allocate(960);
  std::vector<std::string> all;
  proto::MessageMeta meta;
  for (const Tensor& tensor :
       {Tensor(storage, float32, {4, 6, 10}), Tensor(storage, int16, {3, 5}, {-7, 0}, 100),
        Tensor(storage, float6_e2m3fn, {8, 8}, {1, 9}), Tensor(storage, complex128, {}, {}, 944)}) {
    detail::encode_view(tensor, *meta.add_tensors());
    all.push_back(meta.SerializeAsString());
  }
  return all;
}

}  // namespace tensorlease::fuzz
