// Changing bytes seldom leaves valid JSON. This changes whole numbers, strings and list items too, so that
// shapes, attributes and operands come to lie, and the lie gets as far as the passes and the kernels.

#include <algorithm>
#include <array>
#include <cstdint>
#include <random>
#include <string>
#include <vector>

// NOLINTNEXTLINE(readability-identifier-naming): libFuzzer's name
extern "C" std::size_t LLVMFuzzerMutate(std::uint8_t* data, std::size_t size, std::size_t most);

namespace {

struct Span {
  std::size_t begin;
  std::size_t size;
};

struct Tokens {
  std::vector<Span> numbers;  ///< Those in strings too, as in "f32[2,3]".
  std::vector<Span> strings;  ///< Values, not keys.
  std::vector<Span> groups;   ///< Arrays and objects.
};

Tokens find_tokens(const std::string& text) {
  Tokens tokens;
  std::vector<std::size_t> open;
  std::size_t quote = std::string::npos;
  for (std::size_t at = 1; at + 1 < text.size(); ++at) {
    const char c = text[at];
    if (c == '"' && quote == std::string::npos) {
      quote = at;
    } else if (c == '"') {
      if (text[at + 1] != ':') tokens.strings.push_back({quote, at + 1 - quote});
      quote = std::string::npos;
    } else if (const std::size_t end = std::min(text.find_first_not_of("-0123456789", at), text.size());
               end > at) {
      if (std::string_view("[,: ").find(text[at - 1]) != std::string::npos)
        tokens.numbers.push_back({at, end - at});
      at = end - 1;
    } else if (c == '[' || c == '{') {
      open.push_back(at);
    } else if ((c == ']' || c == '}') && !open.empty()) {
      tokens.groups.push_back({open.back(), at + 1 - open.back()});
      open.pop_back();
    }
  }
  return tokens;
}

void mutate(std::string& text, std::minstd_rand& random) {
  constexpr std::array kNumbers{"0",
                                "1",
                                "2",
                                "3",
                                "4",
                                "5",
                                "7",
                                "-1",
                                "-2",
                                "-5",
                                "64",
                                "65536",
                                "2147483647",
                                "9223372036854775807",
                                "-9223372036854775807",
                                "null"};
  const Tokens tokens = find_tokens(text);
  const std::array kinds{&tokens.numbers, &tokens.numbers, &tokens.strings, &tokens.groups};
  const std::vector<Span>& spans = *kinds.at(random() % kinds.size());
  if (spans.empty()) return;
  const Span span = spans[random() % spans.size()];
  const Span other = spans[random() % spans.size()];
  const std::size_t comma = text.find_last_not_of(' ', span.begin - 1);
  const auto choice = random() % 8;
  if (choice == 0 && comma != std::string::npos && text[comma] == ',') {
    text.erase(comma, span.begin + span.size - comma);
  } else if (choice == 1) {
    text.insert(span.begin, text.substr(span.begin, span.size) + ",");
  } else if (choice > 3 && &spans == &tokens.numbers) {
    text.replace(span.begin, span.size, kNumbers.at(random() % kNumbers.size()));
  } else {
    text.replace(span.begin, span.size, text.substr(other.begin, other.size));
  }
}

}  // namespace

// NOLINTNEXTLINE(readability-identifier-naming): libFuzzer's name
extern "C" std::size_t LLVMFuzzerCustomMutator(std::uint8_t* data, std::size_t size, std::size_t most,
                                               unsigned seed) {
  std::minstd_rand random(seed);
  if (size == 0 || data[0] != '{' || random() % 8 == 0) return LLVMFuzzerMutate(data, size, most);
  std::string text(data, data + size);
  mutate(text, random);
  text.resize(std::min(text.size(), most));
  std::ranges::copy(text, data);
  return text.size();
}
