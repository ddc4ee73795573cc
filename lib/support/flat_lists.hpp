#pragma once

#include <cstdint>
#include <span>
#include <vector>

namespace graphopt {

/// A short list of ids for each of a fixed number of owners, all in one array. Each list is set once.
class FlatLists {
 public:
  explicit FlatLists(std::size_t owners = 0) : ranges_(owners) {}

  void set(std::uint32_t owner, const std::vector<std::uint32_t>& items) {
    ranges_[owner] = {static_cast<std::uint32_t>(items_.size()), static_cast<std::uint32_t>(items.size())};
    items_.insert(items_.end(), items.begin(), items.end());
  }

  std::span<const std::uint32_t> operator[](std::uint32_t owner) const {
    return std::span(items_).subspan(ranges_[owner].begin, ranges_[owner].size);
  }

 private:
  struct Range {
    std::uint32_t begin = 0;
    std::uint32_t size = 0;
  };
  std::vector<Range> ranges_;
  std::vector<std::uint32_t> items_;
};

}  // namespace graphopt
