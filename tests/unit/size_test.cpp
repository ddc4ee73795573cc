#include "ir/size.hpp"

#include <cmath>

#include "tests/unit/testing.hpp"

namespace graphopt {

TEST_CASE("a size's formula gives its value at other sizes too") {
  const auto window = [](const Size& n) { return floor_divide(floor_divide(n + 1, 2) * 3 - 5, 4) * n + 1; };
  const std::string formula = window(Size::named("x.1", 10)).formula();
  for (std::int64_t n = 3; n < 40; ++n)
    CHECK(evaluate(formula, {{"x.1", n}}) ==
          static_cast<std::int64_t>(window(static_cast<double>(n)).high()));
}

TEST_CASE("a size that depends on data cancels, and otherwise keeps its bounds") {
  const Size rows = Size::between(0, 10);
  const Size n = Size::named("n", 6);
  CHECK(floor_divide(rows * n * 8, rows * 4).formula() == "2*n");
  CHECK(floor_divide(rows * n * 8, rows * 4).high() == 12);
  CHECK(std::pair((10 - rows).low(), (10 - rows).high()) == std::pair(0.0, 10.0));
  CHECK(floor_divide(n, rows).high() == 6);
  CHECK((rows * n).formula().empty());
  CHECK(broadcast(rows, n).is_same_as(n));
  CHECK(std::isinf((Size::unknown() * n).high()));
  CHECK((Size::unknown() * 0).is_always(0));
}

TEST_CASE("a minimum has a formula only if that stays the smaller as the inputs grow") {
  const Size n = Size::named("n", 6);
  CHECK(minimum(n, 2).is_always(2));
  CHECK(minimum(n, 9.2e18).formula() == "n");
  CHECK(minimum(n, 512).formula().empty());
  CHECK(minimum(n, 512).high() == 6);
  CHECK(maximum(n - 1, 0).formula() == "n-1");
}

}  // namespace graphopt
