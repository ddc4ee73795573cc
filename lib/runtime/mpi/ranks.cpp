// MPI's calls cannot time out, so each runs on a thread that can be left behind, with buffers of its own.

#include "runtime/ranks.hpp"

#include <algorithm>
#include <array>
#include <future>
#include <limits>
#include <sstream>
#include <stdexcept>
#include <thread>

#include <mpi.h>

namespace graphopt::runtime {
namespace {

using Bytes = std::vector<std::byte>;

void check(int status) {
  if (status == MPI_SUCCESS) return;
  std::array<char, MPI_MAX_ERROR_STRING> text{};
  int length = 0;
  MPI_Error_string(status, text.data(), &length);
  throw std::runtime_error(std::string("MPI failed, perhaps as a rank has died: ") + text.data());
}

int narrow(std::size_t count) {
  if (count > std::numeric_limits<int>::max())
    throw std::runtime_error("a collective is too large for MPI; give dgc a smaller bucket_size");
  return static_cast<int>(count);
}

class MpiRanks final : public Ranks {
 public:
  explicit MpiRanks(double timeout_seconds) : timeout_seconds_(timeout_seconds) {
    in_time([] {
      int provided = 0;
      check(MPI_Init_thread(nullptr, nullptr, MPI_THREAD_SERIALIZED, &provided));
      check(MPI_Comm_set_errhandler(MPI_COMM_WORLD, MPI_ERRORS_RETURN));
    });
    check(MPI_Comm_rank(MPI_COMM_WORLD, &rank_));
    check(MPI_Comm_size(MPI_COMM_WORLD, &size_));
  }

  [[nodiscard]] int rank() const override { return rank_; }
  [[nodiscard]] int size() const override { return size_; }
  [[nodiscard]] double timeout_seconds() const override { return timeout_seconds_; }

  void sum(std::byte* to, const std::byte* from, std::size_t count, Element element) override {
    MPI_Datatype type =
        element == Element::F32 ? MPI_FLOAT : (element == Element::F64 ? MPI_DOUBLE : MPI_INT64_T);
    const Bytes total =
        in_time([=, data = Bytes(from, from + count * (element == Element::F32 ? 4 : 8))]() mutable {
          check(MPI_Allreduce(MPI_IN_PLACE, data.data(), narrow(count), type, MPI_SUM, MPI_COMM_WORLD));
          return std::move(data);
        });
    std::ranges::copy(total, to);
  }

  void gather(std::byte* to, const std::byte* from, std::size_t bytes) override {
    const Bytes gathered =
        in_time([own = Bytes(from, from + bytes), ranks = static_cast<std::size_t>(size_)] {
          const int count = narrow(own.size());
          Bytes all(own.size() * ranks);
          check(MPI_Allgather(own.data(), count, MPI_BYTE, all.data(), count, MPI_BYTE, MPI_COMM_WORLD));
          return all;
        });
    std::ranges::copy(gathered, to);
  }

  void leave() override {
    in_time([] { check(MPI_Finalize()); });
  }

 private:
  template <typename Call, typename Result = std::invoke_result_t<Call>>
  [[nodiscard]] Result in_time(Call call) const {
    std::packaged_task<Result()> task(std::move(call));
    std::future<Result> result = task.get_future();
    std::thread(std::move(task)).detach();
    if (result.wait_for(std::chrono::duration<double>(timeout_seconds_)) == std::future_status::ready)
      return result.get();
    std::ostringstream message;
    message << "the other ranks did not answer within " << timeout_seconds_
            << " s (--timeout); one may have died or hung";
    throw std::runtime_error(message.str());
  }

  double timeout_seconds_;
  int rank_ = 0;
  int size_ = 1;
};

}  // namespace
}  // namespace graphopt::runtime

graphopt::runtime::Ranks* graphopt_join_mpi(double timeout_seconds) {
  return new graphopt::runtime::MpiRanks(timeout_seconds);
}
