#include "formats/files.hpp"
#include "report/report.hpp"
#include "support/error.hpp"
#include "tools/graphopt/running.hpp"

namespace graphopt::cli {

bool is_accepted(const Arguments& arguments, const check::Proof& proof) {
  return proof.verdict == check::Verdict::Proved || (proof.is_equal() && arguments.rounding_may_differ) ||
         (proof.only_updates_differ && arguments.updates_may_differ) || arguments.results_may_differ;
}

Status verify(const Arguments& arguments) {
  const auto [a, b] = load_both(arguments);
  if (arguments.run.is_asked) return verify_by_running(arguments, a, b);
  const check::Proof proof = check::prove(a, b);
  const bool accepted = is_accepted(arguments, proof);
  std::string text = proof_text(proof);
  if (proof.only_updates_differ || proof.verdict == check::Verdict::Rounding)
    text += fmt::format("{} --{}-may-differ\n", accepted ? "accepted by" : "to accept that, add",
                        proof.is_equal() ? "rounding" : "updates");
  write_file("-", arguments.json ? proof_json(proof, accepted) : text);
  return accepted ? Status::Done : status_of(proof.verdict);
}

}  // namespace graphopt::cli
