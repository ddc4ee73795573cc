#pragma once

// The processes that run one program together.

#include <cstddef>
#include <cstdint>
#include <memory>

#include "ir/type.hpp"

namespace graphopt::runtime {

/// Each call returns when its result is there, and throws std::runtime_error if that takes too long.
class Ranks {
 public:
  virtual ~Ranks() = default;
  [[nodiscard]] virtual int rank() const = 0;
  [[nodiscard]] virtual int size() const = 0;
  [[nodiscard]] virtual double timeout_seconds() const = 0;

  /// `element` is F32, F64 or I64.
  virtual void sum(std::byte* to, const std::byte* from, std::size_t count, Element element) = 0;
  virtual void gather(std::byte* to, const std::byte* from, std::size_t bytes) = 0;

  /// After a run that ended well. Without it, the launcher takes this rank for failed and ends the others.
  virtual void leave() {}
};

/// Null unless an MPI launcher started this process.
std::unique_ptr<Ranks> join_ranks(double timeout_seconds);

}  // namespace graphopt::runtime

/// What the MPI module exports.
extern "C" graphopt::runtime::Ranks* graphopt_join_mpi(double timeout_seconds);
