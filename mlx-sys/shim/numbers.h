// A table from arrays' ids to numbers. Every evaluation fills some, and the standard tables
// allocate for each entry.
#pragma once

#include <bit>
#include <cstdint>
#include <optional>
#include <utility>
#include <vector>

namespace shim {

class Numbers {
 public:
  explicit Numbers(size_t expected = 16) : entries_(std::bit_ceil(2 * expected + 2)) {}

  // Whether the id is new. If it is not, it keeps its number.
  bool insert(uintptr_t id, size_t number = 0) {
    auto& entry = entries_[place_of(id)];
    if (entry.id) {
      return false;
    }
    entry = {id, number};
    if (2 * ++count_ > entries_.size()) {
      grow();
    }
    return true;
  }

  std::optional<size_t> find(uintptr_t id) const {
    auto& entry = entries_[place_of(id)];
    return entry.id ? std::optional(entry.number) : std::nullopt;
  }

 private:
  // An id is an address, so zero marks a free entry.
  struct Entry {
    uintptr_t id = 0;
    size_t number = 0;
  };

  size_t place_of(uintptr_t id) const {
    // The product's high bits depend on all of the id's.
    size_t place = id * 0x9e3779b97f4a7c15 >> (64 - std::countr_zero(entries_.size()));
    while (entries_[place].id && entries_[place].id != id) {
      place = (place + 1) & (entries_.size() - 1);
    }
    return place;
  }

  void grow() {
    for (auto& entry : std::exchange(entries_, std::vector<Entry>(4 * entries_.size()))) {
      if (entry.id) {
        entries_[place_of(entry.id)] = entry;
      }
    }
  }

  std::vector<Entry> entries_;
  size_t count_ = 0;
};

} // namespace shim
