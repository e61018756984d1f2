#include "convert/side_files.h"

#include <algorithm>

#include "base/json.h"

namespace bitsmith {

bool is_text_side_file(std::string_view name) {
  constexpr std::string_view kNames[] = {"tokenizer.json",     "tokenizer_config.json",
                                         "tokenizer.model",    "chat_template.jinja",
                                         "chat_template.json", "generation_config.json",
                                         "added_tokens.json",  "special_tokens_map.json",
                                         "vocab.json",         "merges.txt",
                                         "USE_POLICY.md"};
  constexpr std::string_view kStarts[] = {"LICENSE", "LICENCE", "License", "license", "NOTICE"};
  return std::ranges::count(kNames, name) > 0 ||
         std::ranges::any_of(kStarts, [&](std::string_view start) { return name.starts_with(start); });
}

bool is_vision_side_file(std::string_view name) { return name.ends_with("processor_config.json"); }

void copy_side_files(const fs::path& from, const fs::path& to, bool with_vision) {
  for (const fs::directory_entry& entry : fs::directory_iterator(from)) {
    const std::string name = entry.path().filename().string();
    if (entry.is_regular_file() && (is_text_side_file(name) || (with_vision && is_vision_side_file(name)))) {
      write_file(to / name, read_file(entry.path(), kMaxJsonFileBytes));
    }
  }
}

}  // namespace bitsmith
