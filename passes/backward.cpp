#include "passes/registry.hpp"
#include "training/drivers/drivers.hpp"

namespace graphopt {

Pass backward_pass() {
  using Kind = OptionSpec::Kind;
  return {"backward",
          "Append the backward pass to a forward-only Paddle program, in Paddle's own gradient ops.",
          Claim::SameForward,
          {{"loss", Kind::Text, "",
            "the scalar output to differentiate; without it, output gradients become inputs"},
           {"parameters", Kind::List, "",
            "selectors of the inputs to find gradients for; by default the trainable ones"},
           {"no_grad", Kind::List, "", "selectors of values that gradients do not pass"},
           {"undetach", Kind::Flag, "false", "let gradients pass the values that the model detaches"},
           {"train", Kind::Flag, "false", "turn dropout and batch norm to training mode"}},
          [](const Program& program, const Options& options, const PassSettings& /*settings*/) {
            return run_backward(program, {.loss = options.if_given("loss", &Options::text),
                                          .parameters = options.list("parameters"),
                                          .no_grad = options.list("no_grad"),
                                          .undetach = options.flag("undetach"),
                                          .train = options.if_given("train", &Options::flag)});
          },
          true};
}

}  // namespace graphopt
