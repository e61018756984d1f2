#pragma once

#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include "base/function_ref.h"
#include "text/tokenizer/pattern.h"

namespace bitsmith {

// Cuts a piece of text where a pattern matches.
struct SplitAtMatches {
  enum class Behavior { kRemoved, kIsolated, kMergedWithPrevious, kMergedWithNext, kContiguous };
  Pattern pattern;
  Behavior behavior = Behavior::kIsolated;
  bool invert = false;
};

// Writes each space as `mark`, and puts one in front of a piece that has none.
struct MarkSpaces {
  enum class Prefix { kNever, kAtStartOfText, kAlways };
  std::string mark;
  Prefix prefix;
};

// Writes each byte as one printable character, as GPT-2 does.
struct SpellBytes {};

using PreTokenizerStep = std::variant<SplitAtMatches, MarkSpaces, SpellBytes>;

// Visits the words that the model encodes one by one. None is empty.
void each_word(std::span<const PreTokenizerStep> steps, std::string_view text, bool at_start_of_text,
               FunctionRef<void(std::string_view)> visit);

// The reverse of SpellBytes. Nothing if a character is outside its alphabet.
std::optional<std::string> unspell_bytes(std::string_view spelled);

}  // namespace bitsmith
