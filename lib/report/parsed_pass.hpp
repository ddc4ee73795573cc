#pragma once

#include "ir/attribute.hpp"

namespace graphopt {

/// A pass of a pipeline, with the options that it was given.
struct ParsedPass {
  struct Option {
    std::string name;
    AttributeValue value;
    std::string text;  ///< It parses back to this option.
  };
  std::string name;
  std::vector<Option> options;
};

std::string pipeline_json(const std::vector<ParsedPass>& passes);

}  // namespace graphopt
