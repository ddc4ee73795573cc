#pragma once

#include <memory>
#include <string>
#include <string_view>

namespace graphopt {

/// An immutable string whose copies share one buffer. It may be a slice of a whole file's text.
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
