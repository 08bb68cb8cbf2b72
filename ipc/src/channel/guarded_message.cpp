// SPDX-License-Identifier: Apache-2.0
// Replaces a message's handles with guarded ones, and warns of the tensors that cannot have one.
#include "channel/guarded_message.hpp"

#include "message/metadata.hpp"
#include "tensorlease/core/guard.hpp"
#include "tensorlease/core/text.hpp"
#include "tensorlease/ipc/channel_kinds.hpp"

namespace tensorlease::detail {

namespace {

// Returns text such as `topic "batches"`.
std::string describe_channel(const ObjectRecord& object) {
  std::string text;
  for_each_channel_kind([&](const auto& kind) {
    if (kind.id == object.kind) text = cat(kind.noun, " ", quote(read_text(object.name)));
  });
  return text;
}

void warn_of_gpu_tensor(const std::string& origin) {
  static constinit std::atomic<bool> has_warned{false};
  if (has_warned.exchange(true)) return;
  print_error(cat("received a GPU tensor from ", origin).c_str(),
              "TENSORLEASE_GUARD neither write-protects nor poisons GPU memory");
}

}  // namespace

std::optional<Message> guard_message(const Region& region, std::uint32_t object_id,
                                     std::optional<Message> message) {
  if (!message || message->size() == 0) return message;
  install_guard_handler();
  const std::string origin = describe_channel(region.objects[object_id]);
  for (Message::Entry& entry : MessageAccess::entries(*message)) {
    Tensor& tensor = entry.tensor;
    if (tensor.storage().on_device()) {
      warn_of_gpu_tensor(origin);
    } else {
      tensor = Tensor(guard_storage(tensor.storage(), origin), tensor.dtype(), tensor.shape(),
                      tensor.strides(), tensor.byte_offset());
    }
  }
  return message;
}

}  // namespace tensorlease::detail
