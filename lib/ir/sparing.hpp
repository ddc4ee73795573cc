#pragma once

// Two types that keep an op small, as a program may have millions.

#include <initializer_list>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

namespace graphopt {

/// A list that is usually empty, and then takes one word.
template <typename Item>
class RareList {
 public:
  RareList() = default;
  RareList(std::vector<Item> items)
      : items_(items.empty() ? nullptr : std::make_unique<std::vector<Item>>(std::move(items))) {}
  RareList(std::initializer_list<Item> items) : RareList(std::vector<Item>(items)) {}
  RareList(const RareList& other) : RareList(other.all()) {}
  RareList(RareList&&) noexcept = default;
  ~RareList() = default;
  RareList& operator=(RareList other) noexcept {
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
  bool operator==(const RareList& other) const { return all() == other.all(); }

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

/// Text that never changes, which copies share. It may be a part of a file's.
class SharedText {
 public:
  SharedText() = default;
  SharedText(std::string text) : size_(text.size()) {
    const auto owner = std::make_shared<const std::string>(std::move(text));
    start_ = {owner, owner->data()};
  }
  SharedText(const std::shared_ptr<const std::string>& whole, std::string_view part)
      : start_(whole, part.data()), size_(part.size()) {}

  [[nodiscard]] std::string_view view() const { return {start_.get(), size_}; }
  [[nodiscard]] bool empty() const { return size_ == 0; }

 private:
  std::shared_ptr<const char> start_;
  std::size_t size_ = 0;
};

}  // namespace graphopt
