// SPDX-License-Identifier: Apache-2.0
// The class `_BlockOwner`, and the limit on the blocks that a process receives.
#include "arrays/block_owner.hpp"

#include <array>

namespace tensorlease::python {

namespace {

using detail::PrivateBlock;

// A process that has this much is collecting its arrays, and would gain nothing from recycling.
constexpr std::size_t most_kept = std::size_t{1} << 30;

struct BlockOwner : boost::noncopyable {
  ~BlockOwner() {
    if (block != nullptr) PrivateBlock::remove(block);
  }

  const void* block = nullptr;
  std::string_view bytes;
};

int get_bytes(PyObject* self, Py_buffer* view, int flags) noexcept {
  const std::string_view bytes =
      nb::inst_ready(self) ? nb::inst_ptr<BlockOwner>(self)->bytes : std::string_view();
  return PyBuffer_FillInfo(view, self, const_cast<char*>(bytes.data()),
                           static_cast<Py_ssize_t>(bytes.size()), 0, flags);
}

}  // namespace

nb::object own_as_private_block(const Storage& storage, std::string_view bytes) {
  if (bytes.size() < PrivateBlock::min_size || PrivateBlock::counted_bytes() >= most_kept ||
      !PrivateBlock::is_affordable(Domain::of(storage), storage.size())) {
    return {};
  }
  nb::object owner = make_block_owner();
  if (!PrivateBlock::add(storage, PrivateBlock::Origin::message)) return {};
  nb::inst_ptr<BlockOwner>(owner)->block = storage.data();
  nb::inst_ptr<BlockOwner>(owner)->bytes = bytes;
  return owner;
}

nb::object make_block_owner() {
  nb::object owner = nb::inst_alloc(nb::type<BlockOwner>());
  new (nb::inst_ptr<BlockOwner>(owner)) BlockOwner;
  nb::inst_mark_ready(owner);
  return owner;
}

void give_block(nb::handle owner, const PrivateBlock& block) noexcept {
  BlockOwner& contents = *nb::inst_ptr<BlockOwner>(owner);
  contents.block = block.data();
  contents.bytes = {reinterpret_cast<const char*>(block.data()), block.storage().size()};
}

void bind_block_owner(nb::module_& module) {
  static const std::array<PyType_Slot, 2> slots{{
      {Py_bf_getbuffer, reinterpret_cast<void*>(get_bytes)},
      {0, nullptr},
  }};
  nb::class_<BlockOwner>(module, "_BlockOwner", nb::is_final(), nb::type_slots(slots.data()))
      .def("__len__", [](const BlockOwner& self) { return self.bytes.size(); });
}

}  // namespace tensorlease::python
