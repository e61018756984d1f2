#pragma once

#include <optional>
#include <string>

struct editline;
struct history;

namespace bitsmith {

// Reads the user's lines: with editing and history on a terminal, and plainly from anything else.
// While it lives, Ctrl-C sets a flag and does not end the program.
class LineEditor {
 public:
  LineEditor();
  ~LineEditor();
  LineEditor(const LineEditor&) = delete;
  LineEditor& operator=(const LineEditor&) = delete;

  bool interactive() const { return editor_ != nullptr; }
  // A line that ends in a backslash goes on in the next. Ctrl-C gives an empty message; the end of input gives none.
  std::optional<std::string> read_message();
  // Whether Ctrl-C has been pressed since the last message was read.
  static bool interrupted();

 private:
  std::optional<std::string> read_line();

  struct editline* editor_ = nullptr;
  struct history* history_ = nullptr;
};

}  // namespace bitsmith
