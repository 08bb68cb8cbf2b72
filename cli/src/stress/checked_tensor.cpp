// SPDX-License-Identifier: Apache-2.0
// Writes and checks the patterns in tensors and payloads.
#include "stress/checked_tensor.hpp"

#include <algorithm>
#include <iostream>
#include <utility>

#include "tensorlease/cuda.hpp"

namespace tensorlease::cli {

namespace {

using Word [[gnu::may_alias, gnu::aligned(1)]] = std::uint64_t;
constexpr std::size_t word_size = sizeof(Word);
constexpr std::uint64_t step = 0x9e3779b97f4a7c15;

// The pattern depends on the size too, so that a part of a tensor is not mistaken for the whole.
std::uint64_t first_word(std::uint64_t key, std::size_t size) noexcept {
  const std::uint64_t mixed = (key * step + size + 1) * step;
  return mixed ^ (mixed >> 32);
}

std::span<std::byte> bytes_of(const Tensor& tensor) noexcept {
  return {static_cast<std::byte*>(tensor.data()), tensor.nbytes()};
}

std::string text_of(std::uint64_t word) { return {reinterpret_cast<char*>(&word), word_size}; }

std::uint64_t word_of(std::string_view text) {
  std::uint64_t word = 0;
  text.copy(reinterpret_cast<char*>(&word), word_size);
  return word;
}

// The payload's key depends on the tensors too, so that a mixture of two messages is noticed.
std::uint64_t payload_key(std::uint64_t id, const Message& message) {
  for (const auto& [name, tensor] : message) id = first_word(id + word_of(name), tensor.nbytes());
  return id;
}

bool is_intact(const Tensor& tensor, std::uint64_t key) noexcept {
  if (!tensor.storage().on_device()) return has_pattern(bytes_of(tensor), key);
  const GpuMode& mode = *GpuMode::current;
  try {
    const Tensor copy = cuda::to_host(mode.domain, tensor);
    ++mode.counts.checked;
    return has_pattern(bytes_of(copy), key);
  } catch (const ProducerGone&) {
    ++mode.counts.abandoned;
  } catch (const OutOfMemory&) {
    return true;  // There is no room for the copy, so nothing can be checked.
  } catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
    return false;
  }
  return true;
}

}  // namespace

// Other processes order the accesses in the next two functions, which ThreadSanitizer cannot see.

[[gnu::no_sanitize_thread]] void fill_pattern(std::span<std::byte> bytes,
                                              std::uint64_t key) noexcept {
  std::byte* data = bytes.data();
  const std::size_t size = bytes.size();
  std::uint64_t word = first_word(key, size);
  std::size_t at = 0;
  for (; at + word_size <= size; at += word_size, word += step) {
    *reinterpret_cast<Word*>(data + at) = word;
  }
  for (; at < size; ++at, word >>= 8) data[at] = static_cast<std::byte>(word);
}

[[gnu::no_sanitize_thread]] bool has_pattern(std::span<const std::byte> bytes,
                                             std::uint64_t key) noexcept {
  const std::byte* data = bytes.data();
  const std::size_t size = bytes.size();
  std::uint64_t word = first_word(key, size);
  std::uint64_t difference = 0;
  std::size_t at = 0;
  for (; at + word_size <= size; at += word_size, word += step) {
    difference |= *reinterpret_cast<const Word*>(data + at) ^ word;
  }
  for (; at < size; ++at, word >>= 8) {
    difference |= static_cast<std::uint64_t>(data[at]) ^ (word & 0xff);
  }
  return difference == 0;
}

CheckedTensor::CheckedTensor(const Domain& domain, std::uint64_t size, std::uint64_t key,
                             Counter& corrupt)
    : tensor_(domain.empty({static_cast<std::int64_t>(size)}, uint8)),
      key_(key),
      corrupt_(&corrupt) {
  fill_pattern(bytes_of(tensor_), key_);
  if (GpuMode::current != nullptr && key % 2 == 1) tensor_ = cuda::copy(domain, tensor_);
}

CheckedTensor::CheckedTensor(Tensor tensor, std::uint64_t key, Counter& corrupt) noexcept
    : tensor_(std::move(tensor)), key_(key), corrupt_(&corrupt) {
  check();
}

CheckedTensor& CheckedTensor::operator=(CheckedTensor&& other) noexcept {
  check();
  tensor_ = std::move(other.tensor_);
  key_ = other.key_;
  corrupt_ = other.corrupt_;
  return *this;
}

void CheckedTensor::check() noexcept {
  if (!tensor_ || corrupt_ == nullptr) return;
  if (tensor_.nbytes() == 0 || !is_intact(tensor_, key_)) ++*std::exchange(corrupt_, nullptr);
}

Message pack(std::uint64_t id, const CheckedTensors& tensors, std::size_t padding) {
  Message message;
  for (const CheckedTensor& item : tensors) message.add(text_of(item.key()), item.tensor());
  std::string payload = text_of(id);
  payload.resize(word_size + std::max(padding, word_size));
  fill_pattern(std::as_writable_bytes(std::span(payload)).subspan(word_size),
               payload_key(id, message));
  message.set_payload(std::move(payload));
  return message;
}

std::optional<std::uint64_t> id_of(const Message& message) {
  const std::string_view payload = message.payload();
  if (payload.size() < 2 * word_size) return std::nullopt;
  const std::uint64_t id = word_of(payload);
  const auto padding = std::as_bytes(std::span(payload)).subspan(word_size);
  return has_pattern(padding, payload_key(id, message)) ? std::optional(id) : std::nullopt;
}

CheckedTensors unpack(const Message& message, Counter& corrupt) {
  CheckedTensors tensors;
  tensors.reserve(message.size());
  for (const auto& [name, tensor] : message) tensors.emplace_back(tensor, word_of(name), corrupt);
  return tensors;
}

}  // namespace tensorlease::cli
