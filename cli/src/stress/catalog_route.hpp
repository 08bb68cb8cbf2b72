// SPDX-License-Identifier: Apache-2.0
// The route through the catalog. Two names are used often, and the first of them is never removed.
// There are more other names than a catalog handle remembers, so their logs end and are made again.
#pragma once

#include "stress/routes.hpp"

namespace tensorlease::cli {

class CatalogRoute final : public Route {
 public:
  explicit CatalogRoute(const RouteSetup& setup)
      : Route(setup, "the catalog"), catalog_(domain_.catalog()) {}

  bool send(RouteUser& user, const CheckedTensors& tensors) override {
    const std::size_t entry = pick_entry(user);
    const std::uint64_t id = storm_.deliveries.begin_send(index_);
    const std::uint64_t known = shared_.versions.at(entry);
    note_version(entry, catalog_.publish(name_of(entry), pack(id, tensors, pick_padding(user))),
                 known + 1, id);
    if (const std::size_t other = pick_entry(user); other != 0 && user.random.one_in(2)) {
      catalog_.remove(name_of(other));
    }
    return true;
  }

  std::optional<CheckedTensors> receive(RouteUser& user) override {
    const std::size_t entry = pick_entry(user);
    const std::uint64_t known = shared_.versions.at(entry);
    const std::uint64_t last_read = last_read_.at(entry);
    const bool waits = user.random.one_in(2);
    const std::optional<Catalog::Entry> found =
        waits ? catalog_.wait(name_of(entry), last_read, pick_wait(user))
              : catalog_.get(name_of(entry));
    if (!found) {
      if (!waits && entry == 0 && known != 0) {
        storm_.fail(shared_.missing, "catalog entry ", name_of(entry), " is gone");
      }
      return std::nullopt;
    }

    const std::optional<std::uint64_t> id = id_of(found->message);
    if (id)
      note_version(entry, found->version, waits ? std::max(known, last_read + 1) : known, *id);
    if (id && found->version == last_read) return std::nullopt;
    if (!id || !storm_.deliveries.note_read(*id, index_)) ++shared_.corrupt;
    ++shared_.catalog_reads;
    detail::raise_to(last_read_.at(entry), found->version);
    return unpack(found->message, shared_.corrupt);
  }

  void release_retained() override {
    for (std::size_t entry = 0; entry < last_read_.size(); ++entry) catalog_.remove(name_of(entry));
  }

 private:
  static std::string name_of(std::size_t entry) { return cat("entry-", entry); }

  // The supervisor must find again what it has just published.
  [[nodiscard]] std::size_t pick_entry(RouteUser& user) const {
    if (user.worker == StressOptions::max_workers) return 0;
    return user.random.below(user.random.one_in(4) ? last_read_.size() : 2);
  }

  // Checks a version that a catalog call returned. `least` follows from the versions that anyone
  // had seen before that call began.
  void note_version(std::size_t entry, std::uint64_t version, std::uint64_t least,
                    std::uint64_t id) {
    const char* problem = version < least ? " came after a later one"
                          : !shared_.contents.claim(version * last_read_.size() + entry, id)
                              ? " has had two messages"
                              : nullptr;
    if (problem != nullptr) {
      storm_.fail(shared_.disordered, "version ", version, " of catalog entry ", name_of(entry),
                  problem);
    }
    detail::raise_to(shared_.versions.at(entry), version);
  }

  Catalog catalog_;
  // The last version of each entry that this process has read.
  std::array<Counter, SharedState::catalog_entries> last_read_{};
};

}  // namespace tensorlease::cli
