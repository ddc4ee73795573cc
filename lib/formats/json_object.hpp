#pragma once

#include "formats/document.hpp"

namespace graphopt {

/// A JSON object that is being edited for writing. It starts from an old one, so unknown keys are kept.
/// Values are JSON text, and keys must outlive it.
class JsonObject {
 public:
  JsonObject(JsonStyle style, std::optional<Node> old) : style_(style) {
    if (!old) return;
    for (const auto& [key, value] : old->members()) add(key, value.text(style));
  }

  void erase(std::string_view key) {
    std::erase_if(entries_, [&](const Entry& entry) { return std::get<1>(entry) == key; });
  }

  /// Erases the key instead unless `is_present`.
  void set(std::string_view key, std::string json, bool is_present = true) {
    erase(key);
    if (is_present) add(key, std::move(json));
  }

  std::string text() {
    const bool is_spaced = style_ == JsonStyle::OneLine;
    std::ranges::sort(entries_);
    std::string text = "{";
    for (const auto& [rank, key, json] : entries_) {
      if (text.size() > 1) text += is_spaced ? ", " : ",";
      append_quoted(key, text);
      (text += is_spaced ? ": " : ":") += json;
    }
    return text += '}';
  }

 private:
  using Entry = std::tuple<std::size_t, std::string_view, std::string>;  ///< Rank, key and value.

  void add(std::string_view key, std::string json) {
    entries_.emplace_back(style_ == JsonStyle::OneLine ? key_rank(key) : 0, key, std::move(json));
  }

  JsonStyle style_;
  std::vector<Entry> entries_;
};

/// A JSON list of `item(0)` to `item(size - 1)`.
template <typename Item>
std::string json_list(JsonStyle style, std::size_t size, const Item& item) {
  std::string text = "[";
  for (std::size_t i = 0; i < size; ++i) {
    if (i > 0) text += style == JsonStyle::OneLine ? ", " : ",";
    text += item(i);
  }
  return text += ']';
}

inline std::string json_string(std::string_view string) {
  std::string text;
  append_quoted(string, text);
  return text;
}

inline std::optional<Node> item_at(const std::vector<Node>& items, std::size_t index) {
  return index < items.size() ? std::optional(items[index]) : std::nullopt;
}

}  // namespace graphopt
