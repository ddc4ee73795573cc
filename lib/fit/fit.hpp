#pragma once

// The pass `fit`, which meets a memory budget at the least added time that it can find. docs/fit.md describes
// its options.

#include "remat/remat.hpp"

namespace graphopt {

struct FitOptions {
  struct Budget {
    enum class Kind : std::uint8_t {
      Default,
      Bytes,
      Share,
      Lowest,
      DeviceMemory,
      FreeMemory,  ///< What a GPU has beside its context and all that is resident.
    } kind = Kind::Default;
    std::vector<std::int64_t> sizes;        ///< One, or for free memory one for each GPU.
    double share = 0.5;                     ///< Of the program's peak.
    std::optional<std::int64_t> allowance;  ///< Of a GPU's memory, in place of the estimate.

    [[nodiscard]] bool is_of_gpus() const { return kind == Kind::DeviceMemory || kind == Kind::FreeMemory; }
  };

  RematOptions remat;
  Budget budget;
  std::vector<std::int64_t> preferred;  ///< Lower sizes than the budget's, which are tried first.
  bool margins = false;
  bool is_outgrown = false;  ///< Batches have outgrown an earlier plan, so this one leaves them more room.
  bool frees_late = false;
  bool or_lowest = false;
  bool reports_residency = false;
  std::optional<std::int64_t> host_bytes;
  std::vector<std::string> keep;  ///< Selectors, as are the next two.
  std::vector<std::string> recompute;
  std::vector<std::string> offload;
  double effort = 1;  ///< Rounds of search. Below 1, a share of one round.
  bool curve = false;
  bool tile = false;
};

PassResult fit(const Program& input, const FitOptions& options, const PassSettings& settings);

}  // namespace graphopt
