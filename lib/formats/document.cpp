#include "formats/document.hpp"

#include <algorithm>
#include <bit>
#include <cmath>

#include <boost/algorithm/string/predicate.hpp>
#include <nlohmann/json.hpp>
#include <simdjson.h>

namespace graphopt {
namespace {

namespace dom = simdjson::dom;
using Kind = dom::element_type;

// Copying and printing a document recurse, so its depth has to be bounded. Each level of regions takes six.
constexpr int kMostDepth = 512;

dom::element element_of(Node::Handle handle) { return std::bit_cast<dom::element>(handle); }
Node::Handle handle_of(dom::element element) { return std::bit_cast<Node::Handle>(element); }
dom::array list_of(dom::element element) { return element.get_array().value_unsafe(); }
dom::object object_of(dom::element element) { return element.get_object().value_unsafe(); }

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

// Falls back to nlohmann/json, which locates errors and accepts byte-order marks and very long integers.
std::string normalize_or_fail(std::string_view text) {
  require_json(text);
  return nlohmann::json::parse(text).dump();
}

// Depth-first search for `target`. It runs only for an error, so that nodes need not carry their paths.
bool find_path(dom::element from, Node::Handle target, std::string& path) {
  if (handle_of(from) == target) return true;
  const auto leads_there = [&](dom::element child, const std::string& step) {
    if (!find_path(child, target, path)) return false;
    path.insert(0, step);
    return true;
  };
  if (from.is_array()) {
    std::size_t index = 0;
    for (const dom::element child : list_of(from)) {
      if (leads_there(child, fmt::format("[{}]", index++))) return true;
    }
  } else if (from.is_object()) {
    for (const auto [key, child] : object_of(from)) {
      if (leads_there(child, fmt::format(".{}", key))) return true;
    }
  }
  return false;
}

class Printer {
 public:
  Printer(Node::Handle root, bool spaced, Node::Handle emptied)
      : root_(root), spaced_(spaced), emptied_(emptied) {}

  std::string print(dom::element element) && {
    text_.clear();
    entries_.clear();
    append(element);
    return text_;
  }

 private:
  struct Entry {
    std::size_t rank;
    std::string_view key;
    dom::element value;
  };

  void append(dom::element element) {
    switch (element.type()) {
      case Kind::OBJECT: return append_object(element);
      case Kind::ARRAY: return append_list(element);
      case Kind::STRING: return append_quoted(element.get_string().value_unsafe(), text_);
      case Kind::INT64: text_ += fmt::format_int(element.get_int64().value_unsafe()).c_str(); return;
      case Kind::UINT64: text_ += fmt::format_int(element.get_uint64().value_unsafe()).c_str(); return;
      case Kind::DOUBLE: text_ += nlohmann::json(element.get_double().value_unsafe()).dump(); return;
      case Kind::BOOL: text_ += element.get_bool().value_unsafe() ? "true" : "false"; return;
      default: text_ += "null";
    }
  }

  void punctuate(char mark) {  // NOLINT(readability-make-member-function-const): it writes the text
    text_ += mark;
    if (spaced_) text_ += ' ';
  }

  void append_list(dom::element list) {
    text_ += '[';
    if (handle_of(list) != emptied_) {
      bool is_first = true;
      for (const dom::element item : list_of(list)) {
        if (!std::exchange(is_first, false)) punctuate(',');
        append(item);
      }
    }
    text_ += ']';
  }

  void append_object(dom::element object) {
    const std::size_t begin = entries_.size();
    for (const auto [key, value] : object_of(object))
      entries_.push_back({spaced_ ? key_rank(key) : 0, key, value});
    const std::size_t end = entries_.size();
    std::sort(
        entries_.begin() + static_cast<std::ptrdiff_t>(begin), entries_.end(),
        [](const Entry& a, const Entry& b) { return a.rank != b.rank ? a.rank < b.rank : a.key < b.key; });
    text_ += '{';
    for (std::size_t i = begin; i < end; ++i) {
      const Entry entry = entries_[i];
      if (i > begin && entry.key == entries_[i - 1].key)
        Node(root_, handle_of(object)).fail("the key \"{}\" is given twice", entry.key);
      if (i > begin) punctuate(',');
      append_quoted(entry.key, text_);
      punctuate(':');
      append(entry.value);
    }
    text_ += '}';
    entries_.resize(begin);
  }

  Node::Handle root_;
  bool spaced_;
  Node::Handle emptied_;
  // Buffers are reused between calls, to avoid growing a new string for each op.
  static inline thread_local std::string text_;
  static inline thread_local std::vector<Entry> entries_;  ///< Of all the objects that are open.
};

}  // namespace

void require_json(std::string_view text) {
  check_depth(text);
  try {
    std::ignore = nlohmann::json::parse(text, [](auto&&... /*event*/) { return false; });  // keeps nothing
  } catch (const nlohmann::json::exception& error) {
    std::string_view message = error.what();
    message.remove_prefix(message.find("] ") + 2);  // the library's own error code
    const bool is_cut = message.find("unexpected end of input") != std::string_view::npos ||
                        message.find("missing closing quote") != std::string_view::npos;
    fail("not valid JSON: {:.300}{}", message.substr(0, message.find("; last read")),
         is_cut ? "; the file seems to be cut short, so save or copy it again" : "");
  }
}

struct Document::Parser : dom::parser {};

Document::Document() : parser_(std::make_unique<Parser>()) {}
Document::~Document() = default;

Node Document::parse(std::string_view text) {
  dom::element root;
  const auto attempt = [&](std::string_view json) {
    const bool has_room = json.size() < parser_->capacity();
    const simdjson::error_code error =
        has_room ? simdjson::SUCCESS : parser_->allocate(json.size() + 1024, kMostDepth + 1);
    if (error == simdjson::MEMALLOC) throw std::bad_alloc();
    return error != simdjson::SUCCESS ? error : parser_->parse(json.data(), json.size()).get(root);
  };
  if (attempt(text) != simdjson::SUCCESS) {
    if (const auto error = attempt(normalize_or_fail(text)))
      fail("cannot read the JSON: {}", simdjson::error_message(error));
  }
  return {handle_of(root), handle_of(root)};
}

bool Node::is_null() const { return element_of(self_).is_null(); }
bool Node::is_string() const { return element_of(self_).is_string(); }
bool Node::is_list() const { return element_of(self_).is_array(); }
bool Node::is_object() const { return element_of(self_).is_object(); }

Node Node::operator[](std::string_view key) const {
  const auto child = find(key);
  if (!child) fail("the key \"{}\" is missing", key);
  return *child;
}

std::optional<Node> Node::find(std::string_view key) const {
  expect(is_object(), "an object");
  dom::element child;
  if (object_of(element_of(self_)).at_key(key).get(child) != simdjson::SUCCESS) return std::nullopt;
  return Node(root_, handle_of(child));
}

Node Node::item(std::size_t index) const {
  const std::vector<Node> all = items();
  if (index >= all.size()) fail("expected at least {} items, found {}", index + 1, all.size());
  return all[index];
}

std::vector<Node> Node::items() const {
  expect(is_list(), "a list");
  const dom::array list = list_of(element_of(self_));
  std::vector<Node> children;
  children.reserve(list.size());
  for (const dom::element child : list) children.emplace_back(root_, handle_of(child));
  return children;
}

std::vector<Node> Node::items(std::string_view key) const {
  const auto child = find(key);
  return child ? child->items() : std::vector<Node>{};
}

std::vector<Member> Node::members() const {
  expect(is_object(), "an object");
  const dom::object object = object_of(element_of(self_));
  std::vector<Member> members;
  members.reserve(object.size());
  for (const auto [key, value] : object) members.push_back({key, Node(root_, handle_of(value))});
  std::ranges::sort(members, {}, &Member::key);
  return members;
}

std::size_t Node::size() const {
  expect(is_object(), "an object");
  return object_of(element_of(self_)).size();
}

std::string_view Node::string() const {
  expect(is_string(), "a string");
  return element_of(self_).get_string().value_unsafe();
}

std::int64_t Node::integer() const {
  expect(element_of(self_).is_int64(), "a whole number");
  return element_of(self_).get_int64().value_unsafe();
}

Integers Node::integers() const {
  Integers numbers;
  for (const Node item : items()) numbers.push_back(item.integer());
  return numbers;
}

double Node::number() const {
  expect(element_of(self_).is_number(), "a number");
  return element_of(self_).get_double().value_unsafe();
}

double Node::amount() const {
  constexpr double kMost = 1e30;
  if (number() < 0 || number() > kMost) fail("expected a number from 0 to {}", kMost);
  return number();
}

bool Node::boolean() const {
  expect(element_of(self_).is_bool(), "true or false");
  return element_of(self_).get_bool().value_unsafe();
}

AttributeValue Node::value() const {
  const dom::element self = element_of(self_);
  switch (self.type()) {
    case Kind::BOOL: return boolean();
    case Kind::INT64: return integer();
    case Kind::UINT64: return self.get_uint64().value_unsafe();
    case Kind::DOUBLE: return number();
    case Kind::STRING: return std::string(string());
    case Kind::ARRAY: {
      AttributeList list;
      list.reserve(list_of(self).size());
      for (const dom::element item : list_of(self)) list.push_back(Node(root_, handle_of(item)).value());
      return AttributeValue::list(std::move(list));
    }
    case Kind::OBJECT: break;
    default: return {};
  }
  if (const auto special = size() == 1 ? find("float") : std::nullopt; special && special->is_string()) {
    if (const auto number = parse_non_finite(special->string())) return *number;
  }
  AttributeDict dict;
  for (const auto& [key, member] : members()) dict.push_back({std::string(key), member.value()});
  return dict;
}

std::string Node::text(JsonStyle style, std::optional<Node> emptied) const {
  return Printer(root_, style == JsonStyle::OneLine, emptied ? emptied->self_ : Handle{})
      .print(element_of(self_));
}

void Node::expect(bool holds, std::string_view kind) const {
  if (holds) return;
  if (is_list() || is_object()) fail("expected {}, found {}", kind, is_list() ? "a list" : "an object");
  fail("expected {}, found {:.60}", kind, compact());
}

std::string Node::path() const {
  std::string path;
  find_path(element_of(root_), self_, path);
  return path;
}

std::optional<double> parse_non_finite(std::string_view text) {
  if (boost::iequals(text, "nan")) return NAN;
  if (boost::iequals(text, "inf")) return HUGE_VAL;
  return boost::iequals(text, "-inf") ? std::optional(-HUGE_VAL) : std::nullopt;
}

std::size_t key_rank(std::string_view key) {
  static constexpr std::array<std::string_view, 10> kLeadingKeys{"op",   "in",    "out",   "name",  "type",
                                                                 "kind", "attrs", "scope", "phase", "facts"};
  // Comparing the first letter first saves most calls of memcmp.
  const auto is_key = [&](std::string_view leading) { return key.starts_with(leading[0]) && key == leading; };
  return static_cast<std::size_t>(std::ranges::find_if(kLeadingKeys, is_key) - kLeadingKeys.begin());
}

void append_quoted(std::string_view string, std::string& text) {
  const auto needs_escape = [](unsigned char c) { return c <= '"' ? c < ' ' || c == '"' : c == '\\'; };
  if (std::any_of(string.begin(), string.end(), needs_escape)) {
    text += nlohmann::json(string).dump();
    return;
  }
  const std::size_t start = text.size();
  text.resize(start + string.size() + 2, '"');
  string.copy(&text[start + 1], string.size());
}

}  // namespace graphopt
