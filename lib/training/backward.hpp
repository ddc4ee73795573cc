#pragma once

// Reverse-mode differentiation.

#include <vector>

#include "ir/program.hpp"

namespace graphopt {

struct BackwardRequest {
  ValueId loss = kNone;  ///< Without one, the gradient of each output becomes an input.
  std::vector<ValueId> inputs;
  std::vector<bool> stops_gradient;  ///< By value.
  bool undetaches = false;           ///< That leaves out what the model itself detaches.
};

struct Differentiated {
  Program program;                 ///< Prepared.
  std::vector<ValueId> unreached;  ///< The inputs on which nothing that is differentiated depends.
};

/// Appends the backward pass, and an output for each gradient. Throws, listing them, if ops have no rule.
Differentiated differentiate(const Program& program, const BackwardRequest& request);

/// If the model itself detaches what follows from `inputs`: a clause that says where, and which option helps.
std::string describe_detach(const Program& program, const BackwardRequest& request,
                            const std::vector<ValueId>& inputs);

/// The program with its dropouts and norms in training or in test mode, prepared.
Program in_mode(const Program& program, bool trains);

/// By value: whether the model stops its gradient. Paddle marks a loop's variable by its first value, and the
/// results of blocks no better, and then passes the marks on. Those do not count. `variables` are a block's
/// inputs that have gradients.
std::vector<bool> find_detached(const Program& program, const std::vector<ValueId>& variables);

}  // namespace graphopt
