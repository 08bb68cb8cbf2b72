// SPDX-License-Identifier: Apache-2.0
// Opens scopes, and issues, encodes and redeems tickets.
#include "tensorlease/ticket.hpp"

#include <boost/crc.hpp>
#include <boost/endian/conversion.hpp>

#include "message/metadata.hpp"
#include "tensorlease/core/guard.hpp"
#include "tensorlease/core/text.hpp"
#include "tensorlease/ipc/domain_state.hpp"
#include "ticket/tickets.hpp"

namespace tensorlease {

namespace detail {

namespace {

constexpr std::string_view ticket_magic = "TLT1";
constexpr std::size_t checksum_size = 4;
constexpr std::size_t max_ticket_size = 4096;

std::string checksum(std::string_view bytes) {
  boost::crc_32_type crc;
  crc.process_bytes(bytes.data(), bytes.size());
  std::string sum(checksum_size, '\0');
  boost::endian::store_little_u32(reinterpret_cast<unsigned char*>(sum.data()), crc.checksum());
  return sum;
}

// Boost fills its table on first use, under a lock. A child that was forked meanwhile would wait
// for that lock forever, so the first use is at load time.
[[gnu::constructor]] void fill_checksum_table() { checksum("any bytes"); }

std::shared_ptr<DomainState> join_for(const proto::Ticket& ticket, Timeout timeout) {
  std::shared_ptr<DomainState> domain = DomainState::find(ticket.domain_id());
  if (!domain) {
    domain = DomainState::open(Address(ticket.domain_name()), {.timeout = timeout},
                               DomainState::IfAbsent::return_null);
  }
  if (!domain) throw TicketError("that domain has ended, or is another user's or machine's");
  if (domain->id() != ticket.domain_id()) {
    throw TicketError("that domain has ended, and another has its name now");
  }
  return domain;
}

}  // namespace

std::string encode_ticket(const proto::Ticket& ticket) {
  std::string bytes(ticket_magic);
  if (!ticket.AppendToString(&bytes)) throw LimitError("the ticket would exceed 2 GiB");
  return bytes + checksum(bytes);
}

proto::Ticket decode_ticket(std::string_view bytes) {
  const auto refuse = [size = bytes.size()](const char* why) {
    return TicketError(cat("cannot redeem a ticket of ", size, " bytes: ", why));
  };
  if (bytes.size() < ticket_magic.size() + checksum_size) throw refuse("it is truncated");
  if (!bytes.starts_with(ticket_magic) || bytes.size() > max_ticket_size) {
    throw refuse("it is not a tensorlease ticket");
  }
  std::string_view body = bytes.substr(0, bytes.size() - checksum_size);
  if (!bytes.ends_with(checksum(body))) throw refuse("it is truncated or damaged");
  body.remove_prefix(ticket_magic.size());
  proto::Ticket ticket;
  if (!ticket.ParseFromArray(body.data(), static_cast<int>(body.size())) ||
      ticket.domain_id().size() != std::tuple_size_v<DomainId> ||
      HoldWord(ticket.hold_word()).kind() != HoldWord::Kind::ticket) {
    throw refuse("it is malformed");
  }
  return ticket;
}

std::string issue_ticket(DomainState& domain, const Tensor& tensor, const Storage* scope_storage) {
  return with_context(cannot("make a ticket in domain", domain.name()), [&] {
    Member& member = domain.member();
    const Context context = member.context();
    if (!tensor) throw InvalidArgument("the tensor is null");
    if (!member.holds(tensor.storage())) throw InvalidArgument("the tensor is of another domain");
    if (scope_storage != nullptr && !member.holds(*scope_storage)) {
      throw InvalidArgument("the scope is of another domain");
    }
    if (tensor.storage().on_device()) {
      StorageAccess::local(tensor.storage())->check_not_inherited();
      StorageAccess::local(tensor.storage())->fence_writes();
    }

    const std::uint32_t scope = scope_storage != nullptr ? object_of(*scope_storage) : domain_scope;
    const HoldWord word(HoldWord::Kind::ticket, scope,
                        context.region.objects[scope].next_serial.fetch_add(1));
    proto::Ticket ticket;
    ticket.set_domain_name(domain.name());
    ticket.set_domain_id(std::string(domain.id()));
    ticket.set_slot(tensor.storage().id().slot);
    ticket.set_generation(tensor.storage().id().generation);
    ticket.set_hold_word(word.bits());
    encode_view(tensor, *ticket.mutable_tensor());
    std::string bytes = encode_ticket(ticket);

    // The hold is this member's until the slot's version has risen. So a death in between leaves no
    // live hold that a scan could miss.
    const Hold hold = add_hold(context, ticket.slot(), context.self);
    critical_window();
    hold.hand_over(word);
    return bytes;
  });
}

Tensor redeem_in(DomainState& domain, const proto::Ticket& ticket) {
  const Context context = domain.member().context();
  const Region& region = context.region;
  const HoldWord word(ticket.hold_word());
  const std::uint32_t slot = ticket.slot();
  if (slot == 0 || slot >= region.slots.used() || word.id() >= region.objects.used()) {
    throw TicketError("it names no storage of that domain");
  }

  // No two tickets ever have the same hold word, so finding the word proves that this ticket has
  // held the storage all along.
  SharedWord* taken = nullptr;
  if (generation_of(region, slot) == ticket.generation() && !is_stale(region, word)) {
    const std::uint64_t size = region.storages[slot].size;
    critical_window();
    taken = find_word(region, slot, [&](SharedWord& shared) {
      HoldWord seen = shared.load();
      if (seen != word) return false;
      check_view(ticket.tensor(), size);
      return shared.compare_exchange_strong(seen, context.self);
    });
  }
  if (taken == nullptr) {
    throw TicketError(is_stale(region, word)
                          ? "its scope has ended, so it is revoked, or was already redeemed"
                          : "it was already redeemed");
  }
  critical_window();
  return decode_view(ticket.tensor(), domain.member().adopt({slot, taken}));
}

}  // namespace detail

using namespace detail;

Scope Domain::scope(std::string_view name) const {
  return with_context(cannot("open scope", name), [&] {
    Member& member = state_->member();
    OpenObject object = open_object(member, member.context(), ObjectKind::scope, name, {});
    return Scope(std::string(name), std::move(object.control));
  });
}

std::string Domain::ticket(const Tensor& tensor) const {
  return issue_ticket(*state_, tensor, nullptr);
}

std::string Domain::ticket(const Tensor& tensor, const Scope& scope) const {
  return issue_ticket(*state_, tensor, &scope.control_storage_);
}

Tensor redeem(std::string_view ticket, Timeout timeout) {
  const proto::Ticket decoded = decode_ticket(ticket);
  return with_context(cannot("redeem a ticket of domain", decoded.domain_name()), [&] {
    try {
      return redeem_in(*join_for(decoded, timeout), decoded);
    } catch (const InvalidArgument& error) {
      is_guard_requested();  // If the variable is at fault, this throws its error again.
      throw TicketError(cat("it is malformed: ", error.what()));
    }
  });
}

}  // namespace tensorlease
