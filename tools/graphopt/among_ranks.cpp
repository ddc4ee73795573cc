#include <spdlog/spdlog.h>

#include "support/error.hpp"
#include "tools/graphopt/commands.hpp"

namespace graphopt::cli {
namespace {

constexpr std::string_view kRank = "{rank}";

void put_rank_into(std::string& path, int rank) {
  for (std::size_t at = 0; (at = path.find(kRank, at)) != std::string::npos;)
    path.replace(at, kRank.size(), std::to_string(rank));
}

}  // namespace

Status among_ranks(Arguments arguments, Status (*command)(const Arguments&)) {
  RunArguments& run = arguments.run;
  const std::unique_ptr<runtime::Ranks> ranks = runtime::join_ranks(run.timeout);
  run.ranks = ranks.get();
  const int rank = ranks ? ranks->rank() : 0;
  if (ranks && ranks->size() > 1 && !run.save.empty() && run.save.find(kRank) == std::string::npos)
    fail("--save: each rank has state of its own, so put {} into the name", kRank);
  for (std::string* path : {&run.save, &run.trace, &run.write_profile}) {
    if (rank > 0 && path->find(kRank) == std::string::npos) path->clear();
    put_rank_into(*path, rank);
  }
  for (auto* paths : {&run.inputs, &run.expect}) {
    for (std::string& path : *paths) put_rank_into(path, rank);
  }
  if (rank > 0) spdlog::set_level(spdlog::level::warn);
  const Status status = command(arguments);
  if (ranks) ranks->leave();
  return status;
}

}  // namespace graphopt::cli
