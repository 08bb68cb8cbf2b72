// SPDX-License-Identifier: Apache-2.0
// This file implements the checks of what a read from a topic, a catalog or a cache may return.
#include "proof/history.hpp"

#include <algorithm>

#include "proof/audit.hpp"

namespace tensorlease::test {

std::size_t History::begin_write(bool removes) {
  Write& write = writes_.at(count_);
  write.began = now();
  write.removes = removes;
  return count_++;
}

void History::end_write(std::size_t id, bool accepted) {
  Write& write = writes_.at(id);
  require(accepted || !write.was_read, "message ", id, " arrived, though its send failed");
  write.refused = !accepted;
  if (accepted) write.returned = now();
}

void History::end_uncertain_write(std::size_t id) {
  writes_.at(id).is_uncertain = true;
  end_write(id, true);
}

void History::note_version(std::size_t id, std::uint64_t version, Moment began) {
  for (const Write& other : writes_) {
    if (other.version == 0) continue;
    require((other.version == version) == (&other == &writes_.at(id)), "message ", id,
            " and version ", version, " do not belong together");
    require(other.version <= version || other.version_known > began, "version ", version,
            " came after version ", other.version);
  }
  Write& write = writes_.at(id);
  if (std::exchange(write.version, version) == 0) write.version_known = now();
}

bool History::may_be_latest(const Write& write, Moment moment) const {
  return std::ranges::none_of(writes_, [&](const Write& later) {
    return !later.is_uncertain && ended_before(later, moment) && ended_before(write, later.began);
  });
}

void History::note_read(std::size_t id) {
  require(id < count_ && !writes_[id].refused && !writes_[id].removes, "message ", id,
          " arrived, though it was not sent");
  writes_[id].was_read = true;
}

void History::add(Reader& reader, std::size_t id) {
  note_read(id);
  require(!reader.had[id], "message ", id, " came twice");
  require(!reader.last || !ended_before(writes_[id], writes_[*reader.last].began), "message ", id,
          " came after a later one");
  reader.had[id] = true;
  reader.last = id;
}

void History::check_next(Reader& reader, Found found, Moment began) {
  if (found) {
    if (reader.last) {
      const std::size_t known = std::exchange(writes_[*reader.last].successor, *found + 1);
      require(known == 0 || known == *found + 1, "subscribers differ on what follows message ",
              *reader.last);
    }
    add(reader, *found);
    require(!ended_before(writes_[*found], reader.began), "message ", *found,
            " is older than the subscription");
  }
  for (std::size_t id = 0; id < count_; ++id) {
    const bool is_due = writes_[id].began > reader.returned &&
                        ended_before(writes_[id], found ? writes_[*found].began : began);
    require(!is_due || reader.had[id], "a subscriber missed message ", id);
  }
}

void History::check_latest(Reader& reader, Found found, Moment began) {
  if (found) add(reader, *found);
  require(may_be_latest(reader.last ? writes_[*reader.last] : before_all, began),
          "a subscriber missed the latest message");
}

void History::check_entry(Found found, Moment began) {
  if (found) {
    note_read(*found);
    return require(may_be_latest(writes_[*found], began), "message ", *found, " was replaced");
  }
  const auto may_have_removed = [&](const Write& write) {
    return write.removes && !write.refused && may_be_latest(write, began);
  };
  require(may_be_latest(before_all, began) || std::ranges::any_of(writes_, may_have_removed),
          "the entry is missing");
}

}  // namespace tensorlease::test
