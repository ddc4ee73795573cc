#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "report/parsed_pass.hpp"

namespace graphopt {

/// A pass's option. Parsing, checking and help all follow from this.
struct OptionSpec {
  enum class Kind : std::uint8_t {
    Flag,
    Count,   ///< A whole number from 0 up.
    Number,  ///< From 0 up; a `%` after it is allowed.
    Bytes,   ///< `4096`, `64KiB`, `1MB`.
    Budget,  ///< Bytes, a percentage or `min`.
    Choice,  ///< One of `choices`.
    Text,
    List,  ///< Of text, separated by commas.
    Counts,
    Numbers,
    Sizes,  ///< Bytes, one for each GPU.
  };

  std::string name;
  Kind kind = Kind::Text;
  std::string fallback;  ///< Empty if the option has no default.
  std::string help;
  std::vector<std::string> choices;
};

/// The options of one pass in a pipeline. In their names `-` and `_` are the same.
class Options {
 public:
  explicit Options(const std::vector<OptionSpec>& specs) : specs_(&specs) {}

  /// Throws if the option is unknown or repeated, or the items do not fit it.
  void set(const std::string& name, const std::vector<std::string>& items);

  [[nodiscard]] bool given(const std::string& name) const { return given_.contains(name); }
  [[nodiscard]] bool are_defaults() const { return given_.empty(); }
  [[nodiscard]] std::vector<std::string> list(const std::string& name) const;
  [[nodiscard]] std::string text(const std::string& name) const;
  [[nodiscard]] bool flag(const std::string& name) const { return text(name) == "true"; }
  [[nodiscard]] std::int64_t count(const std::string& name) const { return counts(name).at(0); }
  [[nodiscard]] double number(const std::string& name) const { return numbers(name).at(0); }
  [[nodiscard]] std::int64_t bytes(const std::string& name) const;
  [[nodiscard]] std::vector<std::int64_t> counts(const std::string& name) const;
  [[nodiscard]] std::vector<double> numbers(const std::string& name) const;
  [[nodiscard]] std::vector<std::int64_t> sizes(const std::string& name) const;

  /// Those that are given, in the order in which the pass declares them.
  [[nodiscard]] std::vector<ParsedPass::Option> parsed() const;

  /// As in `if_given("every", &Options::count)`.
  template <typename Value>
  [[nodiscard]] std::optional<Value> if_given(const std::string& name,
                                              Value (Options::*get)(const std::string&) const) const {
    return given(name) ? std::optional((this->*get)(name)) : std::nullopt;
  }

 private:
  [[nodiscard]] const OptionSpec& spec(const std::string& name) const;

  const std::vector<OptionSpec>* specs_;
  std::map<std::string, std::vector<std::string>> given_;
};

/// KB is 1000 bytes; KiB, Ki and a bare K are 1024. 0 for what is no unit.
double bytes_in_unit(std::string_view text);
/// `4096`, `2e7`, `64KiB`, `20Mi`, `8g` or `8GB`. Throws if it is none of these.
std::int64_t parse_bytes(std::string_view text);

/// `0.1` or `10%`.
double parse_share(std::string_view text);

/// `N`, `mask|seed` and so on, for help.
std::string value_hint(const OptionSpec& spec);

}  // namespace graphopt
