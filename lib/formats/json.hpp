#pragma once

// Reading JSON with errors that say where. Only sources in this folder include it.

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include <nlohmann/json.hpp>

#include "ir/error.hpp"
#include "ir/program.hpp"

namespace graphopt {

using Json = nlohmann::json;

/// Throws an Error that gives the line and column.
Json parse_json(std::string_view text);

/// A place in a document. Each accessor throws an Error, with the path, if the JSON there is not as expected.
class Node {
 public:
  explicit Node(const Json& root) : root_(&root), json_(&root) {}

  [[nodiscard]] const Json& json() const { return *json_; }
  Node operator[](const char* key) const;
  [[nodiscard]] std::optional<Node> find(const char* key) const;
  [[nodiscard]] Node item(std::size_t index) const;
  [[nodiscard]] std::vector<Node> items() const;

  /// The items under `key`; none if the key is missing.
  [[nodiscard]] std::vector<Node> items(const char* key) const;

  [[nodiscard]] const std::string& string() const;
  [[nodiscard]] std::int64_t integer() const;
  [[nodiscard]] double number() const;
  [[nodiscard]] bool boolean() const;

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

 private:
  Node(const Json* root, const Json* json) : root_(root), json_(json) {}
  void expect(bool holds, std::string_view kind) const;
  [[nodiscard]] std::string path() const;

  const Json* root_;
  const Json* json_;
};

/// A boolean, number, string or list of whole numbers; otherwise empty.
Attribute::Content decode(const Json& json);

}  // namespace graphopt
