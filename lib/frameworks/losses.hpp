#pragma once

// The common losses, for a program that has only a model's outputs.

#include "ir/builder.hpp"

namespace graphopt {

struct LossSettings {
  enum class Kind : std::uint8_t { CrossEntropy, BinaryCrossEntropy, MeanSquare, MeanAbsolute, Ctc };

  Kind kind = Kind::CrossEntropy;
  std::string label;                 ///< The name of the input that it adds.
  std::optional<std::int64_t> axis;  ///< Of the classes.
  std::int64_t blank = 0;            ///< CTC's class for no label.
  std::optional<bool>
      takes_probabilities;  ///< Or else scores. Unless it is given, the model's last ops tell.
};

struct AddedLoss {
  ValueId loss = kNone;
  Bindings sizes;         ///< Of the labels' dynamic dimensions, as far as the output's are bound.
  OpId bypassed = kNone;  ///< The model's last softmax or sigmoid, if the loss takes its operand.
  bool takes_probabilities = false;
};

}  // namespace graphopt
