#pragma once

// A file's ops are parsed one at a time, since a parsed document takes several times the room of its text.

#include <functional>

#include "formats/document.hpp"

namespace graphopt {

inline constexpr std::size_t kMostOps = 10'000'000;

class OpList {
 public:
  /// Throws an Error with the line and column if the text is not JSON.
  explicit OpList(std::string text);

  /// The file, with its list of ops left empty.
  [[nodiscard]] Node frame() const { return frame_; }
  [[nodiscard]] std::string_view text() const { return *text_; }
  [[nodiscard]] std::size_t size() const { return ops_.size(); }

  /// `list` is the place in `frame` where the caller expects the ops. Errors of `read` get the op's path.
  void for_each(Node list, const std::function<void(Node)>& read);

  /// For the op that is being read: `canonical`, in the file's own memory if that spells it the same.
  [[nodiscard]] SharedText keep(std::string canonical) const;

 private:
  std::shared_ptr<const std::string> text_;
  std::vector<std::string_view> ops_;
  Document document_;
  Node frame_;
  std::string_view present_;
};

}  // namespace graphopt
