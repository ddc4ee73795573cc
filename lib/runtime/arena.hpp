#pragma once

// SHIM: tests/unit/runtime_test.cpp should include runtime/buffer_assignment.hpp, and say BufferInterval.
#include "runtime/buffer_assignment.hpp"

namespace graphopt::runtime {
using Tenant = BufferInterval;
}
