#include "formats/files.hpp"
#include "ir/error.hpp"
#include "report/report.hpp"
#include "tools/graphopt/running.hpp"

namespace graphopt::cli {

Status verify(const Arguments& arguments) {
  if (arguments.files[0] == "-" && arguments.files[1] == "-")
    fail("only one of A and B can be standard input");
  const Program a = load(arguments, 0);
  const Program b = load(arguments, 1);
  if (arguments.run.is_asked) return verify_by_running(arguments, a, b);
  const check::Proof proof = check::prove(a, b);
  const bool accepted =
      proof.verdict == check::Verdict::Proved || (proof.only_updates_differ && arguments.updates_may_differ);
  write_file("-", arguments.json ? proof_json(proof, accepted) : proof_text(proof));
  return accepted ? Status::Done : status_of(proof.verdict);
}

}  // namespace graphopt::cli
