#include "pipeline/pipeline.hpp"
#include "support/error.hpp"
#include "support/text.hpp"

namespace graphopt {
namespace {

constexpr std::string_view kSpaces = " \t\r\n";

// Splits at separators that are outside quotes, braces and brackets.
std::vector<std::string_view> split_outside(std::string_view text, std::string_view separators) {
  std::vector<std::string_view> parts;
  std::string closers;
  std::size_t start = 0;
  for (std::size_t at = 0; at < text.size(); ++at) {
    const char c = text[at];
    const bool quoted = closers.ends_with('"') || closers.ends_with('\'');
    if (closers.ends_with(c)) {
      closers.pop_back();
    } else if (quoted) {
      continue;
    } else if (const std::size_t opener = std::string_view("{[\"'").find(c);
               opener != std::string_view::npos) {
      closers += std::string_view("}]\"'")[opener];
    } else if (c == '}') {
      fail("'{}' has a }} that closes nothing", text);
    } else if (closers.empty() && separators.find(c) != std::string_view::npos) {
      parts.push_back(text.substr(start, at - start));
      start = at + 1;
    }
  }
  if (!closers.empty()) fail("'{}' lacks a closing {}", text, closers.back());
  parts.push_back(text.substr(start));
  return parts;
}

std::string unquote(std::string_view text) {
  const bool quoted = text.size() >= 2 && (text[0] == '"' || text[0] == '\'') && text.back() == text[0];
  return std::string(quoted ? text.substr(1, text.size() - 2) : text);
}

void parse_options(std::string_view text, Options& options) {
  std::vector<std::string> words;
  for (const std::string_view word : split_outside(text, kSpaces)) {
    if (word.empty()) continue;
    if (!words.empty() && bytes_in_unit(word) > 0) {  // as in budget=8 GB
      words.back() += word;
    } else {
      words.emplace_back(word);
    }
  }
  for (const std::string_view option : words) {
    const std::size_t equals = option.find('=');
    std::vector<std::string> items;
    if (equals != std::string_view::npos) {
      for (const std::string_view item : split_outside(option.substr(equals + 1), ","))
        items.push_back(unquote(item));
    }
    options.set(std::string(option.substr(0, equals)), items);
  }
}

}  // namespace

const Pass& find_pass(std::string_view name) {
  std::vector<std::string> names;
  for (const Pass& pass : all_passes()) {
    if (pass.name == name) return pass;
    names.push_back(pass.name);
  }
  fail("there is no pass '{}'; the passes are {}{}", name, join(names), suggestion(name, names));
}

std::vector<Stage> parse_pipeline(std::string_view text) {
  std::vector<Stage> stages;
  if (trim(text).empty()) return stages;
  for (std::string_view item : split_outside(text, ",")) {
    item = trim(item);
    const std::size_t brace = item.find('{');
    const Pass& pass = find_pass(trim(item.substr(0, brace)));
    Options options(pass.options);
    if (brace != std::string_view::npos) {
      if (!item.ends_with('}')) fail("in '{}', a comma is missing after the }}", item);
      within(pass.name, [&] { parse_options(item.substr(brace + 1, item.size() - brace - 2), options); });
    }
    stages.push_back({&pass, std::move(options)});
  }
  return stages;
}

}  // namespace graphopt
