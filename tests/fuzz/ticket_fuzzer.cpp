// SPDX-License-Identifier: Apache-2.0
// Fuzzes tickets. Each input is tried as a ticket, and as changes to a real ticket with a corrected
// checksum. Tickets are redeemed in this process's own domain, whatever name they carry.
#include <unistd.h>

#include "fuzz.hpp"
#include "tensorlease/ipc/collect_stats.hpp"
#include "tensorlease/ipc/domain_state.hpp"
#include "ticket/tickets.hpp"

namespace tensorlease::fuzz {

namespace {

using namespace detail;

DomainState& domain() {
  static const auto opened = DomainState::open(Address("fuzz-" + std::to_string(getpid())), {},
                                               DomainState::IfAbsent::create);
  return *opened;
}

std::string issue(const Storage& storage) {
  return issue_ticket(domain(), Tensor(storage, float32, {4, 6}), nullptr);
}

Tensor try_redeem(std::string_view bytes) {
  try {
    return redeem_in(domain(), decode_ticket(bytes));
  } catch (const TicketError&) {
    return {};
  } catch (const InvalidArgument&) {
    return {};
  }
}

}  // namespace

void test_one(std::string_view input) {
  {
    const Storage storage = domain().member().allocate(96);
    const std::string real = issue(storage);
    require(!try_redeem(input), "an input is no ticket of this domain");

    proto::Ticket changed = decode_ticket(real);
    int redemptions = 0;
    if (changed.MergeFromString(std::string(input))) {
      if (const Tensor tensor = try_redeem(encode_ticket(changed))) {
        ++redemptions;
        require(tensor.storage() == storage, "a ticket gives no other storage");
        require_within_storage(tensor);
      }
    }
    if (try_redeem(real)) ++redemptions;
    require(redemptions == 1, "a hold is redeemed once, and a bad ticket does not use it up");
  }
  require(collect_stats(domain().member().region()).held.storages == 0, "nothing stays held");
}

std::vector<std::string> seeds() {
  const std::string used = issue(domain().member().allocate(96));
  try_redeem(used);
  proto::Ticket view;
  view.mutable_tensor()->add_shape(1);
  view.mutable_tensor()->set_byte_offset(0);
  return {used, decode_ticket(used).SerializeAsString(), view.SerializeAsString()};
}

}  // namespace tensorlease::fuzz
