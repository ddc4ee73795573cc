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
    const std::vector<std::byte> own = download(from, count * (element == Element::F32 ? 4 : 8));
    std::vector<std::byte> total(own.size());
    hosts_.sum(total.data(), own.data(), count, element);
    upload(to, total);
  }

  void gather(std::byte* to, const std::byte* from, std::size_t bytes) override {
    std::vector<std::byte> all(bytes * static_cast<std::size_t>(size()));
    hosts_.gather(all.data(), download(from, bytes).data(), bytes);
    upload(to, all);
  }

 private:
  std::vector<std::byte> download(const std::byte* from, std::size_t bytes) {
    std::vector<std::byte> copy(bytes);
    device_.download(reinterpret_cast<char*>(copy.data()), from, bytes);
    return copy;
  }

  void upload(std::byte* to, const std::vector<std::byte>& bytes) {
    device_.upload(to, reinterpret_cast<const char*>(bytes.data()), bytes.size());
  }

  Ranks& hosts_;
  Backend& device_;
};

}  // namespace graphopt::runtime
