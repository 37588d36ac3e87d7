// A reference to an array that keeps neither it nor its buffer alive, and so allows donation.
#pragma once

#include <optional>

#include "support.h"

namespace shim {

class WeakArray {
 public:
  explicit WeakArray(const mx::array& array);
  std::optional<mx::array> lock() const;

  bool is_expired() const {
    return description_.expired();
  }
  // No other array gets this number while the reference lasts.
  uintptr_t id() const {
    return id_;
  }

 private:
  std::weak_ptr<void> description_;
  uintptr_t id_;
};

} // namespace shim
