#include "report/front_matter.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <nlohmann/json.hpp>
#include <sstream>
#include <utility>
#include <vector>

#include "base/json.h"
#include "base/log.h"
#include "format/shard_set.h"

namespace bitsmith {

namespace {

// A key at the top level, and all of its lines as they stand. Copying them needs no knowledge of YAML's values.
struct YamlEntry {
  std::string key, lines;
};

std::string_view trim_blanks(std::string_view text) {
  const size_t first = text.find_first_not_of(" \t\n");
  return first == std::string_view::npos ? "" : text.substr(first, text.find_last_not_of(" \t\n") + 1 - first);
}

std::string_view unquoted(std::string_view text) {
  const bool quoted = text.size() >= 2 && (text[0] == '"' || text[0] == '\'') && text.back() == text[0];
  return quoted ? text.substr(1, text.size() - 2) : text;
}

// Follows quotes and brackets, inside which a value may go on at the start of a line.
class OpenValue {
 public:
  bool in_comment() const { return in_comment_; }
  bool is_open() const { return quote_ != 0 || depth_ > 0; }

  // Returns false for a character that is quoted or in a comment.
  bool read(char letter) {
    const bool outside = quote_ == 0;
    in_comment_ = letter != '\n' && (in_comment_ || (outside && letter == '#' && (last_ == ' ' || last_ == '\n')));
    if (in_comment_) return false;
    // Inside single quotes, two stand for one.
    const bool doubled = std::exchange(just_closed_, false) && letter == '\'' && last_ == '\'';
    if (escaped_) {
      escaped_ = false;
    } else if (!outside) {
      escaped_ = quote_ == '"' && letter == '\\';
      just_closed_ = letter == quote_;
      if (just_closed_) quote_ = 0;
    } else if ((letter == '"' || letter == '\'') && (at_start_ || doubled)) {
      quote_ = letter;
    } else if ((letter == '[' || letter == '{') && (at_start_ || depth_ > 0)) {
      ++depth_;
    } else if ((letter == ']' || letter == '}') && depth_ > 0) {
      --depth_;
    }
    if (letter != ' ' && letter != '\n')
      at_start_ = depth_ > 0 && std::string_view("[{,:").find(letter) != std::string_view::npos;
    last_ = letter;
    return outside;
  }

 private:
  char quote_ = 0, last_ = 0;
  int depth_ = 0;
  bool escaped_ = false, at_start_ = true, just_closed_ = false, in_comment_ = false;
};

std::vector<YamlEntry> read_front_matter(const fs::path& path) {
  if (!fs::is_regular_file(path) || fs::file_size(path) > kMaxCardBytes) return {};
  std::string text = read_file(path, kMaxCardBytes);
  std::erase(text, '\r');
  if (text.starts_with("\xEF\xBB\xBF")) text.erase(0, 3);
  std::istringstream lines{std::string(trim_blanks(text))};
  std::string line;
  if (!std::getline(lines, line) || trim_blanks(line) != "---") return {};
  std::vector<YamlEntry> entries(1);
  for (OpenValue value; std::getline(lines, line);) {
    if (line.starts_with("---") && trim_blanks(line) == "---") {
      if (value.is_open()) break;
      return entries;
    }
    const size_t colon = line.find(':');
    const bool starts = !value.is_open() && colon != std::string::npos && line.find_first_of(" \t-#") != 0;
    if (starts) {
      entries.push_back({std::string(unquoted(trim_blanks(std::string_view(line).substr(0, colon))))});
      value = {};
    }
    if (starts || value.is_open()) {
      for (const char letter : line.substr(starts ? colon + 1 : 0) + "\n") value.read(letter);
    }
    entries.back().lines += line + "\n";
  }
  warn("{}: its front matter cannot be read; add the licence, the gating and the tags to the new card", path.string());
  return {};
}

// A value without its comments, on one line. It ends with its brackets, and a comma between them parts it.
std::vector<std::string> scalars_in(std::string_view value, bool bracketed) {
  std::vector<std::string> items(1);
  OpenValue open;
  for (const char letter : value) {
    if (open.read(letter) && bracketed && (letter == '[' || letter == ',' || letter == ']')) {
      items.emplace_back();
    } else if (letter == '\n' || (letter == ' ' && items.back().ends_with(' '))) {
      if (!items.back().ends_with(' ')) items.back() += ' ';
    } else if (!open.in_comment()) {
      items.back() += letter;
    }
  }
  return items;
}

// The items of `[a, b]`, of lines that start with a dash, or a lone value, each as it is written. Only plain and quoted
// strings are kept.
std::vector<std::string> list_items(const YamlEntry& entry) {
  std::vector<std::string> values(1);
  std::istringstream lines(entry.lines.substr(entry.lines.find(':') + 1));
  for (std::string line; std::getline(lines, line);) {
    std::string_view text = trim_blanks(line);
    if (text == "-" || text.starts_with("- ")) {
      values.emplace_back();
      text.remove_prefix(1);
    } else if (text.starts_with('&')) {
      text.remove_prefix(std::min(text.find(' '), text.size()));
    }
    if (!text.starts_with('#')) values.back() += std::string(text) + "\n";
  }
  std::vector<std::string> items;
  for (const std::string& value : values) {
    for (const std::string& part : scalars_in(value, trim_blanks(value).starts_with('['))) {
      const std::string_view item = trim_blanks(part);
      const bool plain = item.find_first_of("&*|>!{") != 0 && item.find(": ") == std::string_view::npos;
      if (!item.empty() && item != "null" && item != "~" && (plain || unquoted(item) != item)) items.emplace_back(item);
    }
  }
  return items;
}

bool is_carried(std::string_view key) {
  if (key.starts_with("adapter_")) key.remove_prefix(key.find('_') + 1);
  return key.starts_with("license") || key.starts_with("extra_gated_") || key == "language" || key == "datasets";
}

YamlEntry renamed(const YamlEntry& entry, const std::string& prefix) {
  return {prefix + entry.key, dump_json(prefix + entry.key) + entry.lines.substr(entry.lines.find(':'))};
}

// The build holds both models, so the terms of both apply. Where each has a key, lists are joined, and any other value
// of the adapter's stands beside the source's as adapter_KEY.
void add_adapter_entries(const std::vector<YamlEntry>& adapter, std::vector<YamlEntry>& entries) {
  for (const YamlEntry& entry : adapter) {
    // An alias would need its anchor, whose name the source may use too.
    if (!is_carried(entry.key) || entry.lines.find(": *") != std::string::npos) continue;
    const auto same = std::ranges::find(entries, entry.key, &YamlEntry::key);
    if (same == entries.end()) {
      entries.push_back(entry);
    } else if (entry.key == "license" || entry.key == "language" || entry.key == "datasets") {
      std::vector<std::string> items = list_items(*same);
      const size_t before = items.size();
      for (const std::string& item : list_items(entry)) {
        if (std::ranges::count(items, unquoted(item), unquoted) == 0) items.push_back(item);
      }
      if (items.size() > before) same->lines = fmt::format("{}:\n- {}\n", entry.key, fmt::join(items, "\n- "));
    } else if (same->lines != entry.lines) {
      entries.push_back(renamed(entry, "adapter_"));
    }
  }
}

// Not those of what the build leaves out, nor of the form that the source was stored in.
bool holds_for_build(std::string_view tag, bool has_tower) {
  std::string words = " ";
  for (const unsigned char letter : tag)
    words += std::isalnum(letter) != 0 ? static_cast<char>(std::tolower(letter)) : ' ';
  words += ' ';
  const auto has_any = [&](std::initializer_list<std::string_view> list) {
    return std::ranges::any_of(
        list, [&](std::string_view word) { return words.find(fmt::format(" {} ", word)) != std::string::npos; });
  };
  if (!has_tower && has_any({"image", "vision", "visual", "video", "multimodal", "vlm", "vl"})) return false;
  return !has_any({"audio", "speech", "any to any", "mtp", "multi token prediction", "fp8", "gptq", "awq",
                   "compressed tensors", "int4", "int8", "w4a16", "w8a16", "w8a8"});
}

// Whether it defines an anchor that `text` seems to use.
bool is_aliased_in(const YamlEntry& entry, const std::string& text) {
  const size_t mark = entry.lines.find(" &");
  if (mark == std::string::npos) return false;
  const std::string name = entry.lines.substr(mark + 2, entry.lines.find_first_of(" \n", mark + 2) - mark - 2);
  return !name.empty() && text.find("*" + name) != std::string::npos;
}

}  // namespace

std::string card_front_matter(const fs::path& source_folder, const std::string& base_model, std::string_view relation,
                              bool has_tower) {
  std::vector<YamlEntry> entries = read_front_matter(source_folder / "README.md");
  add_adapter_entries(read_front_matter(source_folder / kOverlayFolder / "README.md"), entries);
  std::vector<std::string> tags = {"mlx", "bitsmith"};
  std::string kept, carried;
  for (const YamlEntry& entry : entries) carried += is_carried(entry.key) ? entry.lines : "";
  for (const YamlEntry& entry : entries) {
    if (is_carried(entry.key)) {
      kept += entry.lines;
    } else if (!entry.key.empty() && is_aliased_in(entry, carried)) {
      kept += renamed(entry, "source_").lines;
    }
    if (entry.key != "tags") continue;
    for (const std::string& tag : list_items(entry)) {
      if (std::ranges::count(tags, unquoted(tag), unquoted) == 0 && holds_for_build(unquoted(tag), has_tower))
        tags.push_back(tag);
    }
  }
  std::string text = fmt::format("---\nlibrary_name: mlx\npipeline_tag: {}\ntags:\n",
                                 has_tower ? "image-text-to-text" : "text-generation");
  for (const std::string& tag : tags) text += "- " + tag + "\n";
  if (!base_model.empty())
    text += fmt::format("base_model: {}\nbase_model_relation: {}\n", dump_json(base_model), relation);
  return text + kept + "---\n";
}

}  // namespace bitsmith
