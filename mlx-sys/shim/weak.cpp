#include "weak.h"

namespace {

std::weak_ptr<void> describe(const mx::array&);
void redirect(mx::array&, std::shared_ptr<void>);

// An explicit instantiation may name a private member.
template <auto member>
struct ArrayAccess {
  friend std::weak_ptr<void> describe(const mx::array& array) {
    return array.*member;
  }
  friend void redirect(mx::array& array, std::shared_ptr<void> description) {
    using Description = typename std::decay_t<decltype(array.*member)>::element_type;
    array.*member = std::static_pointer_cast<Description>(std::move(description));
  }
};
template struct ArrayAccess<&mx::array::array_desc_>;

} // namespace

shim::WeakArray::WeakArray(const mx::array& array)
    : description_(describe(array)), id_(array.id()) {}

std::optional<mx::array> shim::WeakArray::lock() const {
  auto description = description_.lock();
  if (!description) {
    return {};
  }
  auto array = placeholder({}, mx::bool_);
  redirect(array, std::move(description));
  return array;
}
