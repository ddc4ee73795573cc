#pragma once

// Collectives on device memory by way of the host, for ranks that share a card, which NCCL refuses.

#include "runtime/backend.hpp"

namespace graphopt::runtime {

class RelayedRanks final : public Ranks {
 public:
  RelayedRanks(Ranks& hosts, Backend& device) : hosts_(hosts), device_(device) {}

  [[nodiscard]] int rank() const override { return hosts_.rank(); }
  [[nodiscard]] int size() const override { return hosts_.size(); }
  [[nodiscard]] double timeout_seconds() const override { return hosts_.timeout_seconds(); }

  void sum(std::byte* to, const std::byte* from, std::size_t count, Element element) override {
    std::vector<std::byte> total(count * (element == Element::F32 ? 4 : 8));
    hosts_.sum(total.data(), download(from, total.size()).data(), count, element);
    device_.upload(to, reinterpret_cast<const char*>(total.data()), total.size());
  }

  void gather(std::byte* to, const std::byte* from, std::size_t bytes) override {
    std::vector<std::byte> all(bytes * static_cast<std::size_t>(size()));
    hosts_.gather(all.data(), download(from, bytes).data(), bytes);
    device_.upload(to, reinterpret_cast<const char*>(all.data()), all.size());
  }

 private:
  std::vector<std::byte> download(const std::byte* from, std::size_t bytes) {
    std::vector<std::byte> copy(bytes);
    device_.download(reinterpret_cast<char*>(copy.data()), from, bytes);
    return copy;
  }

  Ranks& hosts_;
  Backend& device_;
};

}  // namespace graphopt::runtime
