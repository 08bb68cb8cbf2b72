// SPDX-License-Identifier: Apache-2.0
// Splitting a message into segments, and assembling it from them.
#include "tensorlease/ipc/segments.hpp"

#include "message/metadata.hpp"
#include "tensorlease/core/layout_planner.hpp"
#include "tensorlease/core/text.hpp"

namespace tensorlease::detail {

namespace {

// Copying this many bytes costs less than a separate transfer, and so does sending them as gaps.
constexpr std::size_t small_run = 64 << 10;
constexpr std::size_t largest_pack = 1 << 20;
// A run keeps the alignment that it has in its storage.
constexpr std::size_t alignment = 64;

using MetadataSize = std::int32_t;

// Says how a run is sent. If it is not packed, `position.pack` is the index of its own segment.
struct SentRun {
  // This is the copy of the run's view, if the run is compacted.
  Tensor compacted;
  bool is_packed = false;
  PackPosition position;
};

Tensor compact(const Tensor& view, const Domain& domain, DeviceCopy copy_on_device) {
  const Compaction plan(view.dtype(), view.shape(), view.strides());
  const Tensor source(view.storage(), view.dtype(), dims(plan.source_shape),
                      dims(plan.source_strides), view.byte_offset());
  const Tensor copy =
      view.storage().on_device() ? copy_on_device(domain, source) : domain.copy(source);
  return {copy.storage(), view.dtype(), view.shape(), dims(plan.strides)};
}

Tensor byte_row(const Storage& storage, std::size_t begin, std::size_t end) {
  return {storage, uint8, {static_cast<std::int64_t>(end - begin)}, {}, begin};
}

Message read_description(std::string_view bytes, std::span<const Tensor> segments,
                         const Domain& domain) {
  MetadataSize size = -1;
  bytes.remove_prefix(bytes.copy(reinterpret_cast<char*>(&size), sizeof size));
  proto::MessageMeta meta;
  if (size < 0 || std::cmp_greater(size, bytes.size()) ||
      !meta.ParseFromArray(bytes.data(), size)) {
    throw InvalidArgument("it is cut short, or has a number out of range");
  }
  Message message;
  message.set_payload(std::string(bytes.substr(size)));
  Tensor empty;
  for (proto::TensorMeta& tensor : *meta.mutable_tensors()) {
    const bool has_segment = tensor.storage() < segments.size();
    if (!has_segment && !empty) empty = domain.empty({0}, uint8);
    const Tensor& segment = has_segment ? segments[tensor.storage()] : empty;
    check_view(tensor, segment.nbytes());
    tensor.set_byte_offset(segment.byte_offset() + tensor.byte_offset());
    message.add(tensor.name(), decode_view(tensor, segment.storage()));
  }
  return message;
}

}  // namespace

SegmentedMessage split_message(const Message& message, const Domain& domain,
                               DeviceCopy copy_on_device) {
  const std::span entries(message.begin(), message.size());
  std::vector<SourceView> views;
  views.reserve(entries.size());
  for (const auto& [name, tensor] : entries) {
    views.push_back({tensor.storage().id().slot, static_cast<std::int64_t>(tensor.byte_offset()),
                     tensor.dtype(), tensor.shape(), tensor.strides()});
  }
  const CopyPlan plan = plan_layout(views, {Aliasing::touching_views, alignment, small_run});

  std::vector<Tensor> segments;
  const auto allocate = [&domain](std::size_t size) { return domain.allocate(size); };
  Packer<small_run, largest_pack, decltype(allocate)> packer(allocate);
  std::vector<SentRun> sent_runs;
  sent_runs.reserve(plan.runs.size());
  for (const Run& run : plan.runs) {
    SentRun& sent = sent_runs.emplace_back();
    const Tensor& view = entries[run.view].tensor;
    if (run.is_compacted) sent.compacted = compact(view, domain, copy_on_device);
    const Storage& copy = sent.compacted.storage();
    Tensor row =
        copy ? byte_row(copy, 0, copy.size()) : byte_row(view.storage(), run.begin, run.end);
    sent.is_packed = row.nbytes() <= small_run && !row.storage().on_device();
    if (sent.is_packed) {
      sent.position = packer.add({static_cast<const char*>(row.data()), row.nbytes()}, alignment);
    } else {
      sent.position.pack = static_cast<std::uint32_t>(segments.size());
      segments.push_back(std::move(row));
    }
  }
  const auto first_pack = static_cast<std::uint32_t>(segments.size());
  for (const Storage& pack : packer.finish()) segments.push_back(byte_row(pack, 0, pack.size()));

  proto::MessageMeta meta;
  for (std::size_t index = 0; index < entries.size(); ++index) {
    const auto& [name, tensor] = entries[index];
    proto::TensorMeta& described = *meta.add_tensors();
    described.set_name(name);
    const std::size_t run = plan.run_of_view[index];
    if (run == CopyPlan::no_run) {
      encode_view(tensor, described);
      described.set_storage(static_cast<std::uint32_t>(segments.size()));
      described.set_byte_offset(0);
      continue;
    }
    const auto& [compacted, is_packed, position] = sent_runs[run];
    encode_view(compacted ? compacted : tensor, described);
    described.set_storage((is_packed ? first_pack : 0) + position.pack);
    described.set_byte_offset(position.offset +
                              (compacted ? 0 : tensor.byte_offset() - plan.runs[run].begin));
  }

  std::string description(sizeof(MetadataSize), '\0');
  if (!meta.AppendToString(&description)) {
    throw LimitError("the message's names and shapes exceed the limit of 2 GiB");
  }
  const MetadataSize size = meta.GetCachedSize();
  std::memcpy(description.data(), &size, sizeof size);
  description += message.payload();
  return {std::move(description), std::move(segments)};
}

Message assemble_message(std::string_view description, std::span<const Tensor> segments,
                         const Domain& domain) {
  try {
    return read_description(description, segments, domain);
  } catch (const InvalidArgument& error) {
    throw InvalidArgument(cat("the description of a relayed message is malformed: ", error.what()));
  }
}

}  // namespace tensorlease::detail
