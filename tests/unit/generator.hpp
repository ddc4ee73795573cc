#pragma once

#include <array>
#include <random>

#include "tests/unit/testing.hpp"

namespace graphopt::testing {

/// Seeded random programs with views, writes, randomness, collectives and unknown ops.
class Generator {
 public:
  explicit Generator(unsigned seed) : random_(seed) {}

  unsigned below(std::size_t limit) { return static_cast<unsigned>(random_() % limit); }

  std::string program() {
    std::string text = "in x; param w; state s;";
    for (unsigned i = 5 + below(25); i > 0; --i) text += op(true);
    text += "backward;";
    for (unsigned i = 3 + below(12); i > 0; --i) text += op(false);
    return text + "out " + values_.back() + " " + values_[below(values_.size())];
  }

 private:
  std::string op(bool forward) {
    const std::size_t recent = values_.size() - 1 - below(std::min<std::size_t>(3, values_.size()));
    const std::string first = values_[recent];
    const std::string second = values_[below(values_.size())];
    const std::string name = fmt::format("v{}", ++count_);
    std::string results = fmt::format("{}:{}", name, 300 * (1 + below(3)));
    std::string rest = first + " " + second;
    switch (below(forward ? 16 : 40)) {
      case 0:
      case 1: rest = first + "&"; break;
      case 2:
      case 3:
        rest = first + "!& " + second;
        if (below(4) != 0 && recent > 2) values_.erase(values_.begin() + static_cast<std::ptrdiff_t>(recent));
        break;
      case 4: rest += '~'; break;
      case 5: rest = first + " s+"; break;
      case 6: rest += std::array{" @random", " @collective", " @unknown", "!"}.at(below(4)); break;
      case 8: rest += " @random @replayable"; break;
      case 9:
        results = name + ":300";
        rest = first + " @copy";
        break;
      case 7:
        results += " " + name + "b";
        values_.push_back(name + "b");
        break;
      default: rest += below(2) == 0 ? " @fusible" : " @heavy";
    }
    values_.push_back(name);
    return fmt::format("{} = op{} {}\n", results, rest.find_first_of("!+~") == std::string::npos ? 0 : count_,
                       rest);
  }

  std::mt19937 random_;
  std::vector<std::string> values_{"w", "s", "x"};
  int count_ = 0;
};

}  // namespace graphopt::testing
