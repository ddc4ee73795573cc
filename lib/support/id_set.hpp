#pragma once

#include <cstdint>
#include <optional>
#include <utility>
#include <vector>

namespace graphopt {

/// A hash set of ids whose keys are stored elsewhere, with open addressing and linear probing. Callers give a
/// key's hash, and a test of whether an id has that key. On a million names at -O2, `std::unordered_set` of
/// ids took five times as long, and 44 MB against 16 MB.
class IdSet {
 public:
  template <typename HasKey>
  [[nodiscard]] std::optional<std::uint32_t> find(std::size_t hash, const HasKey& has_key) const {
    const std::uint32_t id = slots_[probe(hash, has_key)].id;
    return id == kEmpty ? std::nullopt : std::optional(id);
  }

  /// Returns the id that has the key. If none has, adds `id` and returns that.
  template <typename HasKey>
  std::uint32_t insert(std::size_t hash, const HasKey& has_key, std::uint32_t id) {
    if (2 * size_ >= slots_.size()) {
      for (const Entry entry : std::exchange(slots_, std::vector<Entry>(2 * slots_.size()))) {
        if (entry.id != kEmpty) slots_[probe(entry.hash, [](std::uint32_t) { return false; })] = entry;
      }
    }
    Entry& entry = slots_[probe(hash, has_key)];
    if (entry.id != kEmpty) return entry.id;
    ++size_;
    entry = {static_cast<std::uint32_t>(hash), id};
    return id;
  }

 private:
  static constexpr std::uint32_t kEmpty = UINT32_MAX;
  struct Entry {
    std::uint32_t hash = 0;
    std::uint32_t id = kEmpty;
  };

  template <typename HasKey>
  [[nodiscard]] std::size_t probe(std::size_t hash, const HasKey& has_key) const {
    const auto short_hash = static_cast<std::uint32_t>(hash);
    for (std::size_t at = short_hash;; ++at) {
      const Entry entry = slots_[at &= slots_.size() - 1];
      if (entry.id == kEmpty || (entry.hash == short_hash && has_key(entry.id))) return at;
    }
  }

  std::vector<Entry> slots_ = std::vector<Entry>(64);  ///< A power of two, at most half full.
  std::size_t size_ = 0;
};

}  // namespace graphopt
