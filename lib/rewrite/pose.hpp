#pragma once

#include "rewrite/build_problem.hpp"  // SHIM
