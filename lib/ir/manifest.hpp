#pragma once

#include <string>
#include <vector>

namespace graphopt {

/// How the two programs of a split step fit together. Every value goes by one name in both.
struct Manifest {
  struct Entry {
    std::string name;
    std::string type;
    std::string of;  ///< For a gradient: the output or input that it belongs to, if that is known.
  };
  std::vector<Entry> inputs;
  std::vector<Entry> parameters;
  std::vector<Entry> state;
  std::vector<Entry> outputs;
  std::vector<Entry> saved;       ///< Further outputs of the forward program, which the backward one reads.
  std::vector<Entry> shape_only;  ///< Forward values of which it needs only the shape.
  std::vector<Entry> output_gradients;
  std::vector<Entry> gradients;
  bool updates = false;
};

}  // namespace graphopt
