#pragma once

// The modelled device, and presets for real cards.

#include <array>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

namespace graphopt {

/// The number formats that a card multiplies at different rates. `F8` stands for int8 too.
enum class Precision : std::uint8_t { F64, F32, TF32, F16, BF16, F8 };
inline constexpr std::array<std::string_view, 6> kPrecisionNames{"f64", "f32", "tf32", "f16", "bf16", "f8"};

struct Device {
  double flops_per_second = 400e12;  ///< For each precision that has no rate of its own.
  double bytes_per_second = 3e12;
  double link_bytes_per_second = 25e9;       ///< Between device and host.
  double network_bytes_per_second = 1.25e9;  ///< Between ranks.
  double network_latency = 25e-6;
  double launch_seconds = 0;  ///< Added to each op that runs a kernel.
  std::array<std::optional<double>, kPrecisionNames.size()> flops_by_precision;
  std::string preset;   ///< The one that it started from, if any.
  double slowdown = 1;  ///< Of kernels that a profile lacks, against their modelled time.

  [[nodiscard]] double flops_per_second_in(Precision precision) const {
    return flops_by_precision.at(static_cast<std::size_t>(precision)).value_or(flops_per_second);
  }
};

/// The preset for a name such as `h100`, or for a card as its driver names it: `NVIDIA H100 80GB HBM3`.
std::optional<Device> find_device(std::string_view name);
std::vector<std::string> device_names();

}  // namespace graphopt
