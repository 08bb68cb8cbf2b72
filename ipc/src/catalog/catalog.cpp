// SPDX-License-Identifier: Apache-2.0
// The public calls of the catalog.
#include "tensorlease/catalog.hpp"

#include <algorithm>

#include "catalog/catalog_state.hpp"
#include "tensorlease/core/text.hpp"

namespace tensorlease {

using namespace detail;

Catalog Domain::catalog() const { return Catalog(std::make_shared<CatalogState>(*this)); }

std::uint64_t Catalog::publish(std::string_view name, const Message& message) const {
  return with_context(cannot("publish catalog entry", name), [&] {
    return state_->open(state_->member().context(), name)->replace(message);
  });
}

std::optional<Catalog::Entry> Catalog::get(std::string_view name) const {
  return with_context(cannot("get catalog entry", name),
                      [&] { return state_->read(state_->member().context(), name, 0); });
}

std::optional<Catalog::Entry> Catalog::wait(std::string_view name, std::uint64_t newer_than,
                                            Timeout timeout) const {
  return with_context(cannot("wait for catalog entry", name), [&] {
    Deadline deadline(timeout);
    const auto in_time = [&](auto operation) {
      return run_with_timeout(state_->member(), deadline.left(), operation);
    };
    const auto read = [&](const Context& context) {
      return state_->read(context, name, newer_than);
    };
    std::optional<Entry> latest = in_time(read);
    if (latest || deadline.passed()) return latest;
    const auto entry = in_time([&](const Context& context) { return state_->open(context, name); });
    if (!entry) return latest;
    Waiter().wait(entry->log().body().readable, deadline.left(), [&] {
      if (entry->log().version() <= newer_than) return false;
      latest = in_time(read);
      return latest || deadline.passed();
    });
    return latest;
  });
}

std::uint64_t Catalog::version(std::string_view name) const {
  return with_context(cannot("check catalog entry", name),
                      [&] { return state_->version(state_->member().context(), name); });
}

std::vector<std::string> Catalog::names() const {
  std::vector<std::string> names;
  with_context(cannot("list the catalog"), [&] {
    const Transaction transaction(state_->member().context());
    const Region& region = transaction.region;
    for (std::uint32_t id = 1; id < region.objects.used(); ++id) {
      if (region.objects[id].kind == catalog_entry_kind.id && Log(region, id).version() != 0) {
        names.push_back(read_text(region.objects[id].name));
      }
    }
  });
  std::ranges::sort(names);
  return names;
}

bool Catalog::remove(std::string_view name) const {
  return with_context(cannot("remove catalog entry", name), [&] {
    const auto entry = state_->find(state_->member().context(), name);
    return entry && entry->clear();
  });
}

}  // namespace tensorlease
