#pragma once

#include <span>
#include <string>
#include <string_view>

#include "base/file.h"
#include "base/json.h"

namespace bitsmith {

struct ModelCard {
  std::string source;  // a hub name, or the name of a folder
  bool from_hub = false;
  fs::path source_folder;  // its README gives the licence and the languages
  // The words that make the same files again: {"bitsmith", "quantize", SOURCE, "-o", "OUT", ...}. Leave out what does
  // not change the result, such as --threads and the output's real path, or equal builds get different cards.
  std::span<const std::string> command;
  const Json& report;  // in the shape of `report --json`; a class's "method" is shown if it has one
};

// The text of README.md: the hub's front matter, the recipe table and the command.
std::string render_model_card(const ModelCard& card);

// Puts `markdown` into the folder's README.md in place of any earlier evaluation, and keeps the rest of the file.
void write_card_evaluation(const fs::path& folder, std::string_view markdown);

}  // namespace bitsmith
