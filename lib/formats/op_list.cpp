#include "formats/op_list.hpp"

#include <array>

#include "support/text.hpp"

namespace graphopt {
namespace {

/// Finds the list of ops by its keys and brackets alone. Whatever it passes over is parsed afterwards.
class Scanner {
 public:
  explicit Scanner(std::string_view text) : text_(text) {}

  /// The text with the list's items left out; all of it, and no items, if there is no such list.
  std::string cut_out(std::vector<std::string_view>& items) {
    constexpr std::array<std::string_view, 1> kInGraphopt{"ops"};
    constexpr std::array<std::string_view, 6> kInPir{"program", "regions", "", "blocks", "", "ops"};
    if (!go_to(kInPir) && !go_to(kInGraphopt)) return std::string(text_);
    const std::size_t begin = at_;
    for (bool has_more = !is_next(']'); has_more; has_more = take(',')) {
      skip_spaces();
      const std::size_t start = at_;
      skip_value();
      items.push_back(text_.substr(start, at_ - start));
      if (items.size() > kMostOps) fail("the program has more than the limit of {} ops", kMostOps);
    }
    return std::string(text_.substr(0, begin)).append(text_.substr(at_));
  }

 private:
  /// Stops inside the list at `path`, in which an empty key is a list's first item.
  template <typename Path>
  bool go_to(const Path& path) {
    at_ = 0;
    return std::ranges::all_of(
               path,
               [&](std::string_view key) { return key.empty() ? take('[') : take('{') && find_key(key); }) &&
           take('[');
  }

  bool find_key(std::string_view key) {
    do {
      if (!is_next('"')) return false;
      const std::size_t start = at_;
      skip_string();
      const bool is_it = trim(text_.substr(start, at_ - start), "\"") == key;
      if (!take(':')) return false;
      if (is_it) return true;
      if (key == "program" && text_.substr(start).starts_with(R"("format")"))
        return false;  // spares a second pass
      skip_spaces();
      skip_value();
    } while (take(','));
    return false;
  }

  void skip_spaces() { at_ = std::min(text_.find_first_not_of(" \t\r\n", at_), text_.size()); }

  bool is_next(char mark) {
    skip_spaces();
    return at_ < text_.size() && text_[at_] == mark;
  }

  bool take(char mark) {
    if (!is_next(mark)) return false;
    ++at_;
    return true;
  }

  void skip_string() {
    for (++at_; at_ < text_.size() && text_[at_] != '"'; ++at_) at_ += text_[at_] == '\\' ? 1 : 0;
    at_ = std::min(at_ + 1, text_.size());
  }

  void skip_value() {
    for (std::size_t depth = 0; at_ < text_.size();) {
      const char c = text_[at_];
      if (c == '"') {
        skip_string();
        continue;
      }
      const bool closes = c == '}' || c == ']';
      if (depth == 0 && (closes || c == ',')) return;
      ++at_;
      if (c == '{' || c == '[') ++depth;
      if (closes && --depth == 0) return;
    }
  }

  std::string_view text_;
  std::size_t at_ = 0;
};

// On an error it parses the whole text, so that its line and column are the file's.
Node parse_part(Document& document, std::string_view part, std::string_view whole) {
  try {
    return document.parse(part);
  } catch (const Error&) {
    require_json(whole);
    throw;
  }
}

}  // namespace

OpList::OpList(std::string text)
    : text_(std::make_shared<const std::string>(std::move(text))),
      frame_(parse_part(document_, Scanner(*text_).cut_out(ops_), *text_)) {}

void OpList::for_each(Node list, const std::function<void(Node)>& read) {
  present_ = {};
  for (const Node op : list.items()) read(op);  // of a file whose keys the scanner could not follow
  Document document;
  for (std::size_t i = 0; i < ops_.size(); ++i) {
    const Node op = parse_part(document, present_ = ops_[i], *text_);
    const auto path = [&] { return fmt::format("{}[{}]", list.path(), i); };
    try {
      read(op);
    } catch (const JsonError& error) {
      throw error.under(path());
    } catch (const Error& error) {
      throw JsonError(path(), error.what());
    }
  }
}

SharedText OpList::keep(std::string canonical) const {
  if (canonical == present_) return {text_, present_};
  return canonical;
}

}  // namespace graphopt
