#pragma once

#include <memory>
#include <string_view>

#include "base/function_ref.h"

struct pcre2_real_code_8;

namespace bitsmith {

// A pattern of tokenizer.json, over valid UTF-8. Any thread may use it.
class Pattern {
 public:
  static Pattern regex(std::string_view source);
  static Pattern literal(std::string_view text);

  // Covers the text from left to right with matches, which may be empty, and the gaps between them.
  void each_part(std::string_view text, FunctionRef<void(std::string_view part, bool matched)> visit) const;

 private:
  Pattern(std::string_view source, unsigned options);

  std::shared_ptr<pcre2_real_code_8> code_;
};

}  // namespace bitsmith
