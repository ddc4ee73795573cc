#include "formats/json.hpp"

#include <algorithm>
#include <limits>

namespace graphopt {
namespace {

// Copying and printing a document recurse, so its depth has to be bounded. Each level of regions takes six.
constexpr int kMostDepth = 512;

void check_depth(std::string_view text) {
  int depth = 0;
  bool in_string = false;
  for (std::size_t i = 0; i < text.size(); ++i) {
    const char c = text[i];
    if (c == '"') {
      in_string = !in_string;
    } else if (in_string) {
      if (c == '\\') ++i;
    } else if (c == '[' || c == '{') {
      if (++depth > kMostDepth) fail("at byte {}: JSON is nested more than {} deep", i, kMostDepth);
    } else if (c == ']' || c == '}') {
      --depth;
    }
  }
}

// Searching for the node only when there is an error keeps paths out of the ordinary reading.
bool find_path(const Json& from, const Json* target, std::string& path) {
  if (&from == target) return true;
  if (!from.is_structured()) return false;
  for (const auto& child : from.items()) {
    if (!find_path(child.value(), target, path)) continue;
    path.insert(0, from.is_array() ? "[" + child.key() + "]" : "." + child.key());
    return true;
  }
  return false;
}

bool is_int64(const Json& json) {
  constexpr auto kMost = static_cast<std::uint64_t>(std::numeric_limits<std::int64_t>::max());
  return json.is_number_integer() && (!json.is_number_unsigned() || json.get<std::uint64_t>() <= kMost);
}

}  // namespace

Json parse_json(std::string_view text) {
  check_depth(text);
  try {
    return Json::parse(text);
  } catch (const Json::exception& error) {
    std::string_view message = error.what();
    message.remove_prefix(message.find("] ") + 2);  // the library's own error code
    fail("not valid JSON: {}", message.substr(0, message.find("; last read")));
  }
}

Node Node::operator[](const char* key) const {
  const auto child = find(key);
  if (!child) fail("the key \"{}\" is missing", key);
  return *child;
}

std::optional<Node> Node::find(const char* key) const {
  expect(json_->is_object(), "an object");
  const auto child = json_->find(key);
  if (child == json_->end()) return std::nullopt;
  return Node(root_, &*child);
}

Node Node::item(std::size_t index) const {
  expect(json_->is_array(), "a list");
  if (index >= json_->size()) fail("expected at least {} items, found {}", index + 1, json_->size());
  return {root_, &(*json_)[index]};
}

std::vector<Node> Node::items() const {
  expect(json_->is_array(), "a list");
  std::vector<Node> children;
  children.reserve(json_->size());
  for (const Json& child : *json_) children.push_back(Node(root_, &child));
  return children;
}

std::vector<Node> Node::items(const char* key) const {
  const auto child = find(key);
  return child ? child->items() : std::vector<Node>{};
}

const std::string& Node::string() const {
  expect(json_->is_string(), "a string");
  return json_->get_ref<const std::string&>();
}

std::int64_t Node::integer() const {
  expect(is_int64(*json_), "a whole number");
  return json_->get<std::int64_t>();
}

double Node::number() const {
  expect(json_->is_number(), "a number");
  return json_->get<double>();
}

bool Node::boolean() const {
  expect(json_->is_boolean(), "true or false");
  return json_->get<bool>();
}

void Node::expect(bool holds, std::string_view kind) const {
  if (holds) return;
  if (json_->is_structured()) fail("expected {}, found {}", kind, json_->is_array() ? "a list" : "an object");
  fail("expected {}, found {:.60}", kind, json_->dump());
}

std::string Node::path() const {
  std::string path;
  find_path(*root_, json_, path);
  return path.empty() ? "the top level" : path.substr(path[0] == '.' ? 1 : 0);
}

Attribute::Content decode(const Json& json) {
  if (json.is_boolean()) return json.get<bool>();
  if (is_int64(json)) return json.get<std::int64_t>();
  if (json.is_number()) return json.get<double>();
  if (json.is_string()) return json.get<std::string>();
  if (json.is_array() && std::all_of(json.begin(), json.end(), is_int64))
    return json.get<std::vector<std::int64_t>>();
  return {};
}

}  // namespace graphopt
