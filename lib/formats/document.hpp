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

enum class JsonStyle : std::uint8_t {
  Compact,  ///< What nlohmann/json would dump: no spaces, and sorted keys.
  OneLine,  ///< A space after each comma and colon, and keys ordered by `key_rank`.
};

/// An Error at a place in a document. The path is kept apart so that a caller can put its own in front.
class JsonError : public Error {
 public:
  /// `path` is like `.ops[3].in`, or empty for the root.
  JsonError(const std::string& path, const std::string& reason)
      : Error(fmt::format("at {}: {}", path.empty() ? "the top level" : path.substr(path[0] == '.' ? 1 : 0),
                          reason)),
        path_(path),
        reason_(reason) {}
  [[nodiscard]] JsonError under(const std::string& parent) const { return {parent + path_, reason_}; }

 private:
  std::string path_;
  std::string reason_;
};

/// A place in a Document. Each accessor throws an Error, with the path, if the JSON there is not as expected.
class Node {
 public:
  [[nodiscard]] bool is_null() const;
  [[nodiscard]] bool is_string() const;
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
  [[nodiscard]] std::size_t size() const;  ///< Of an object.

  [[nodiscard]] std::string_view string() const;
  [[nodiscard]] std::int64_t integer() const;
  [[nodiscard]] Integers integers() const;
  [[nodiscard]] double number() const;
  [[nodiscard]] bool boolean() const;

  /// A number from 0 up, small enough that sums of them stay finite.
  [[nodiscard]] double amount() const;

  /// Any JSON; the inverse of `to_json`.
  [[nodiscard]] AttributeValue value() const;

  /// The list `emptied` is printed without its items.
  [[nodiscard]] std::string text(JsonStyle style, std::optional<Node> emptied = std::nullopt) const;
  [[nodiscard]] std::string compact() const { return text(JsonStyle::Compact); }

  template <typename... Args>
  [[noreturn]] void fail(fmt::format_string<Args...> message, Args&&... args) const {
    throw JsonError(path(), fmt::format(message, std::forward<Args>(args)...));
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

/// `inf`, `-inf` or `nan`, in any case.
std::optional<double> parse_non_finite(std::string_view text);

/// graphopt JSON orders keys by this rank, which puts its own first, and then alphabetically.
std::size_t key_rank(std::string_view key);

/// Appends `string` as a JSON string.
void append_quoted(std::string_view string, std::string& text);

}  // namespace graphopt
