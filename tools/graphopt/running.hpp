#pragma once

// What `run` and `verify --run` share.

#include "report/run_report.hpp"
#include "tools/graphopt/commands.hpp"

namespace graphopt::cli {

/// One program on one device, with its inputs loaded.
class Run {
 public:
  /// Adds the inputs that it makes up to `inputs`.
  Run(const Arguments& arguments, std::size_t position, const Program& program,
      runtime::Executable executable, Tensors& inputs);

  /// Runs all the steps. `times` gets those of each but the first, which is cold, unless it is the only one.
  RunReport take_steps(std::vector<std::vector<runtime::OpTime>>* times = nullptr);
  runtime::Executor& machine() { return machine_; }

 private:
  const Arguments& arguments_;
  const Program& program_;
  std::string name_;
  runtime::Executor machine_;
  std::size_t made_up_ = 0;
};

runtime::Executable compile(const Arguments& arguments, std::size_t position, const Program& program);

/// Each is a file, or NAME=FILE for a .npy file.
Tensors read_tensor_files(const std::vector<std::string>& files);

/// The tensors of `--inputs`. Throws if one is no input of any of the programs.
Tensors read_inputs(const Arguments& arguments, const std::vector<const Program*>& programs);

/// Prints the report, unless another rank does.
void print_runs(const Arguments& arguments, const std::vector<RunReport>& runs,
                const std::optional<RunVerdict>& verdict);

Status status_of(check::Verdict verdict);

}  // namespace graphopt::cli
