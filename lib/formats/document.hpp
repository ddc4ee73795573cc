#pragma once

// Reading JSON quickly, with errors that say where, and printing its parts in a canonical form.

#include <array>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "ir/program.hpp"
#include "support/error.hpp"

namespace graphopt {

struct Member;

/// A place in a Document. Each accessor throws an Error, with the path, if the JSON there is not as expected.
class Node {
 public:
  [[nodiscard]] bool is_null() const;
  [[nodiscard]] bool is_list() const;
  [[nodiscard]] bool is_object() const;

  Node operator[](std::string_view key) const;
  [[nodiscard]] std::optional<Node> find(std::string_view key) const;
  [[nodiscard]] Node item(std::size_t index) const;
  [[nodiscard]] std::vector<Node> items() const;

  /// The items under `key`; none if the key is missing.
  [[nodiscard]] std::vector<Node> items(std::string_view key) const;

  /// In the order of their keys.
  [[nodiscard]] std::vector<Member> members() const;

  [[nodiscard]] std::string_view string() const;
  [[nodiscard]] std::int64_t integer() const;
  [[nodiscard]] double number() const;
  [[nodiscard]] bool boolean() const;

  /// A number from 0 up, small enough that sums of them stay finite.
  [[nodiscard]] double amount() const;

  /// A boolean, number, string or list of whole numbers; otherwise empty.
  [[nodiscard]] Attribute::Content content() const;

  /// What nlohmann/json would dump: no spaces, and sorted keys. The list `emptied` is printed without items.
  [[nodiscard]] std::string compact(std::optional<Node> emptied = std::nullopt) const;

  /// With a space after each comma and colon, and keys in the order of `comes_before`.
  [[nodiscard]] std::string one_line() const;

  template <typename... Args>
  [[noreturn]] void fail(fmt::format_string<Args...> message, Args&&... args) const {
    graphopt::fail("at {}: {}", path(), fmt::format(message, std::forward<Args>(args)...));
  }

  /// Runs `work`, and gives any Error that it throws this place.
  template <typename Work>
  [[nodiscard]] auto locate(const Work& work) const {
    try {
      return work();
    } catch (const Error& error) {
      fail("{}", error.what());
    }
  }

  [[nodiscard]] std::string path() const;

  /// The bytes of a simdjson element, which keep that library's large header out of this one.
  using Handle = std::array<std::uintptr_t, 2>;
  Node(Handle root, Handle self) : root_(root), self_(self) {}

 private:
  void expect(bool holds, std::string_view kind) const;

  Handle root_;
  Handle self_;
};

struct Member {
  std::string_view key;
  Node value;
};

class Document {
 public:
  Document();
  ~Document();

  /// The root, which is valid until the next call. Throws an Error that gives the line and column.
  Node parse(std::string_view text);

 private:
  struct Parser;
  std::unique_ptr<Parser> parser_;
};

/// Throws an Error that gives the line and column, unless `text` is JSON. It builds no document.
void require_json(std::string_view text);

/// The order of keys in graphopt JSON: its own in their usual order, then the others alphabetically.
bool comes_before(std::string_view key, std::string_view other);

/// Appends `string` as a JSON string.
void append_quoted(std::string_view string, std::string& text);

}  // namespace graphopt
