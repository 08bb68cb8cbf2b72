// SPDX-License-Identifier: Apache-2.0
#include "codec/pieces.hpp"

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <map>
#include <numeric>
#include <tuple>

#include "codec/wire.hpp"
#include "tensorlease/cuda.hpp"

namespace tensorlease::python {

namespace {

// Copying this much costs less than a transfer of its own, and so does sending it in vain.
constexpr std::int64_t small_run = 64 << 10;
// Keeping one packed tensor keeps its whole pack.
constexpr std::int64_t largest_pack = 1 << 20;
constexpr std::int64_t alignment = 64;

using Sizes = std::vector<std::int64_t>;

// A range of a storage's bytes.
struct Run {
  Storage storage;
  std::int64_t begin = 0;
  std::int64_t end = 0;
  std::size_t piece = 0;
  std::int64_t shift = 0;  // from an offset in the storage to the same byte's in the piece
};

Run reach_of(const Tensor& tensor) {
  const std::int64_t bits = tensor.dtype().element_bits();
  std::int64_t begin = 0;
  std::int64_t end = bits;
  for (std::size_t dim = 0; dim < tensor.ndim(); ++dim) {
    const std::int64_t step = (tensor.shape()[dim] - 1) * tensor.strides()[dim] * bits;
    (step < 0 ? begin : end) += step;
  }
  const auto offset = static_cast<std::int64_t>(tensor.byte_offset());
  return {tensor.storage(), offset + (begin >> 3), offset + ((end + 7) >> 3)};
}

bool is_mostly_gaps(const Tensor& tensor) {
  std::int64_t bits = tensor.dtype().element_bits();
  for (std::size_t dim = 0; dim < tensor.ndim(); ++dim) {
    if (tensor.strides()[dim] != 0) bits *= tensor.shape()[dim];
  }
  const Run reach = reach_of(tensor);
  return reach.end - reach.begin > std::max(bits / 8 * 2, small_run);
}

// A copy that keeps the order of the dimensions in memory, and stores a broadcast one once.
Tensor without_gaps(const Tensor& tensor, const Domain& domain) {
  if (tensor.storage().on_device()) {
    return cuda::copy(domain, without_gaps(cuda::to_host(domain, tensor), domain),
                      cuda::device_of(tensor));
  }
  std::vector<std::size_t> order(tensor.ndim());
  std::iota(order.begin(), order.end(), 0);
  std::erase_if(order, [&](std::size_t dim) { return tensor.strides()[dim] == 0; });
  std::ranges::sort(order, std::less{}, [&](std::size_t dim) {
    return std::pair(-std::abs(tensor.strides()[dim]), dim);
  });
  Sizes shape;
  Sizes strides;
  for (const std::size_t dim : order) {
    shape.push_back(tensor.shape()[dim]);
    strides.push_back(tensor.strides()[dim]);
  }
  const Tensor copy = domain.copy(tensor.data(), shape, tensor.dtype(), strides);
  strides.assign(tensor.ndim(), 0);
  for (std::size_t at = 0; at < order.size(); ++at) strides[order[at]] = copy.strides()[at];
  return {copy.storage(), tensor.dtype(), tensor.shape(), strides};
}

// The runs of a message, no two of which touch.
class Runs {
 public:
  // Adds a tensor's reach, joined with each run that it touches.
  void add(const Tensor& tensor) {
    Run run = reach_of(tensor);
    for (auto next = first_from(run); next != by_end_.end() &&
                                      next->second.storage == run.storage &&
                                      next->second.begin <= run.end;) {
      run.begin = std::min(run.begin, next->second.begin);
      run.end = std::max(run.end, next->second.end);
      next = by_end_.erase(next);
    }
    const Key key(run.storage.id().slot, run.end);
    by_end_.emplace(key, std::move(run));
  }

  // The run that has all of a tensor's elements, or null.
  const Run* around(const Tensor& tensor) {
    const Run reach = reach_of(tensor);
    const auto found = first_from(reach);
    if (found == by_end_.end()) return nullptr;
    const Run& run = found->second;
    return run.storage == reach.storage && run.begin <= reach.begin && reach.end <= run.end
               ? &run
               : nullptr;
  }

  // Gives each run its place in a piece, at the alignment that it has in its storage.
  std::vector<Tensor> lay_out(const Domain& domain) {
    std::vector<Tensor> pieces;
    std::vector<Run*> pack;
    std::int64_t pack_bytes = 0;
    const auto close_pack = [&] {
      const Tensor piece = domain.zeros({pack_bytes}, uint8);
      for (Run* run : pack) {
        run->piece = pieces.size();
        std::memcpy(piece.storage().data() + run->begin + run->shift,
                    run->storage.data() + run->begin, run->end - run->begin);
      }
      pieces.push_back(piece);
      pack.clear();
      pack_bytes = 0;
    };

    for (auto& [key, run] : by_end_) {
      const std::int64_t start = run.begin / alignment * alignment;
      const std::int64_t size = run.end - start;
      if (size > small_run || run.storage.on_device()) {
        run.piece = pieces.size();
        run.shift = -start;
        pieces.push_back({run.storage, uint8, {size}, {}, static_cast<std::size_t>(start)});
        continue;
      }
      if (pack_bytes + size > largest_pack) close_pack();
      run.shift = pack_bytes - start;
      pack.push_back(&run);
      pack_bytes += (size + alignment - 1) / alignment * alignment;
    }
    if (!pack.empty()) close_pack();
    return pieces;
  }

 private:
  using Key = std::pair<std::uint32_t, std::int64_t>;

  std::map<Key, Run>::iterator first_from(const Run& run) {
    return by_end_.lower_bound({run.storage.id().slot, run.begin});
  }

  std::map<Key, Run> by_end_;
};

// Tensors with the same identity are the same view.
auto identity_of(const Tensor& tensor) {
  return std::tuple(tensor.storage().id().slot, tensor.byte_offset(), to_string(tensor.dtype()),
                    Sizes(tensor.shape().begin(), tensor.shape().end()),
                    Sizes(tensor.strides().begin(), tensor.strides().end()));
}

// The tensors as they will be sent. Each that has elements is then within one of `runs`.
std::vector<Tensor> gather(const Message& message, const Domain& domain, Runs& runs) {
  std::vector<Tensor> tensors;
  for (const auto& [name, tensor] : message) {
    tensors.push_back(tensor);
    if (tensor.numel() != 0 && !is_mostly_gaps(tensor)) runs.add(tensor);
  }
  std::map<decltype(identity_of({})), Tensor> copies;
  for (Tensor& tensor : tensors) {
    if (tensor.numel() == 0 || runs.around(tensor) != nullptr) continue;
    Tensor& copy = copies[identity_of(tensor)];
    if (!copy) copy = without_gaps(tensor, domain);
    runs.add(copy);
    tensor = copy;
  }
  return tensors;
}

Sizes get_sizes(Reader& in, std::uint64_t count) {
  Sizes sizes;
  while (sizes.size() < count) sizes.push_back(in.get<std::int64_t>());
  return sizes;
}

Message read_description(Reader in, const std::vector<Tensor>& runs, const Domain& domain) {
  Message message;
  message.set_payload(std::string(in.get_text()));
  Storage nothing;
  while (!in.rest.empty()) {
    const std::string_view name = in.get_text();
    const auto dtype = in.get<DType>();
    const std::uint64_t ndim = in.get_index(Tensor::max_ndim + 1);
    const Sizes shape = get_sizes(in, ndim);
    const Sizes strides = get_sizes(in, ndim);
    const std::size_t piece = in.get_index(runs.size() + 1);
    if (piece == 0) {
      if (!nothing) nothing = domain.allocate(0);
      message.add(std::string(name), {nothing, dtype, shape, strides, in.get_size()});
      continue;
    }
    const Tensor& run = runs[piece - 1];
    Tensor tensor(run.storage(), dtype, shape, strides,
                  run.byte_offset() + in.get_index(run.nbytes() + 1));
    if (tensor.numel() != 0) {
      const Run reach = reach_of(tensor);
      if (std::cmp_less(reach.begin, run.byte_offset()) ||
          std::cmp_greater(reach.end, run.byte_offset() + run.nbytes())) {
        throw InvalidArgument("a tensor reaches outside its piece");
      }
    }
    message.add(std::string(name), std::move(tensor));
  }
  return message;
}

}  // namespace

Pieces split(const Message& message, const Domain& domain) {
  Runs runs;
  const std::vector<Tensor> tensors = gather(message, domain, runs);
  std::vector<Tensor> pieces = runs.lay_out(domain);

  Writer out;
  out.put_text(message.payload());
  auto entry = message.begin();
  for (const Tensor& tensor : tensors) {
    out.put_text((entry++)->name);
    out.put(tensor.dtype());
    out.put_size(tensor.ndim());
    for (const std::int64_t size : tensor.shape()) out.put(size);
    for (const std::int64_t stride : tensor.strides()) out.put(stride);
    // Piece 0 is none, for a tensor with no elements.
    const Run* run = tensor.numel() == 0 ? nullptr : runs.around(tensor);
    out.put_size(run == nullptr ? 0 : run->piece + 1);
    out.put_size(run == nullptr ? 0 : tensor.byte_offset() + run->shift);
  }
  return {std::move(out.bytes), std::move(pieces)};
}

Message assemble(std::string_view description, const std::vector<Tensor>& runs,
                 const Domain& domain) {
  try {
    return read_description(Reader{description, "it is cut short, or has a number out of range"},
                            runs, domain);
  } catch (const InvalidArgument& error) {
    throw InvalidArgument(std::string("the description of a relayed message is malformed: ") +
                          error.what());
  }
}

}  // namespace tensorlease::python
