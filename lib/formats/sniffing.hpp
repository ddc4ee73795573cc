#pragma once

#include <string>

namespace graphopt {

/// A text file as plain UTF-8, whether it has a byte-order mark or is UTF-16. For a file that people are
/// likely to pass by mistake, it throws and says what that is.
std::string as_json_text(std::string file);

}  // namespace graphopt
