#include "training/startup.hpp"

#include "frameworks/framework.hpp"
#include "frameworks/prepare.hpp"

namespace graphopt {

std::optional<Program> startup_for_added_state(const Program& program) {
  std::vector<ValueId> added;
  std::ranges::copy_if(program.inputs, std::back_inserter(added), [&](ValueId input) {
    return program.values[input].origin == Origin::State &&
           program.values[input].name.starts_with("graphopt.");
  });
  const auto& training = framework_of(program).training;
  if (!training || std::ranges::none_of(added, [&](ValueId input) { return program.values[input].is_added; }))
    return std::nullopt;
  Builder builder(program);
  builder.start_interface("");
  for (const ValueId input : added)
    training->store_in_scope(builder, TensorBuilder(builder).full(program.type_of(input), 0),
                             program.values[input].name);
  return finish_rewrite(std::move(builder));
}

}  // namespace graphopt
