#pragma once

#include <initializer_list>
#include <memory>
#include <vector>

namespace graphopt {

/// A vector that takes one pointer while it is empty. It keeps ops small, as a program may have millions.
template <typename Item>
class ThinVector {
 public:
  ThinVector() = default;
  ThinVector(std::vector<Item> items)
      : items_(items.empty() ? nullptr : std::make_unique<std::vector<Item>>(std::move(items))) {}
  ThinVector(std::initializer_list<Item> items) : ThinVector(std::vector<Item>(items)) {}
  ThinVector(const ThinVector& other) : ThinVector(other.all()) {}
  ThinVector(ThinVector&&) noexcept = default;
  ~ThinVector() = default;
  ThinVector& operator=(ThinVector other) noexcept {
    items_ = std::move(other.items_);
    return *this;
  }

  [[nodiscard]] const std::vector<Item>& all() const {
    static const std::vector<Item> kEmpty;
    return items_ ? *items_ : kEmpty;
  }
  [[nodiscard]] const Item* begin() const { return items_ ? items_->data() : nullptr; }
  [[nodiscard]] const Item* end() const { return begin() + size(); }
  [[nodiscard]] std::size_t size() const { return items_ ? items_->size() : 0; }
  [[nodiscard]] bool empty() const { return size() == 0; }
  const Item& operator[](std::size_t position) const { return (*items_)[position]; }
  [[nodiscard]] const Item& back() const { return items_->back(); }
  bool operator==(const ThinVector& other) const { return all() == other.all(); }

  void clear() { items_.reset(); }
  void push_back(Item item) {
    if (!items_) items_ = std::make_unique<std::vector<Item>>();
    items_->push_back(std::move(item));
  }
  template <typename Test>
  void erase_if(const Test& test) {
    if (items_) std::erase_if(*items_, test);
  }

 private:
  std::unique_ptr<std::vector<Item>> items_;
};

}  // namespace graphopt
