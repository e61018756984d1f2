#include "report/front_matter.h"

#include <fmt/format.h>

#include <algorithm>
#include <nlohmann/json.hpp>
#include <sstream>
#include <vector>

#include "base/json.h"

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
  bool is_open() const { return quote_ != 0 || depth_ > 0; }

  // Returns false for a character that is quoted.
  bool read(char letter) {
    const bool outside = quote_ == 0;
    if (escaped_) {
      escaped_ = false;
    } else if (!outside) {
      escaped_ = quote_ == '"' && letter == '\\';
      if (letter == quote_) quote_ = 0;
    } else if ((letter == '"' || letter == '\'') && (at_start_ || letter == last_)) {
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
  bool escaped_ = false, at_start_ = true;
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
    if (line.starts_with("---") && trim_blanks(line) == "---")
      return value.is_open() ? std::vector<YamlEntry>() : entries;
    const size_t colon = line.find(':');
    const bool starts = !value.is_open() && colon != std::string::npos && line.find_first_of(" \t-#") != 0;
    if (starts) {
      entries.push_back({std::string(unquoted(trim_blanks(std::string_view(line).substr(0, colon))))});
      value = {};
    }
    if (starts || value.is_open()) {
      for (const char letter : line.substr(starts ? colon + 1 : 0)) value.read(letter);
    }
    entries.back().lines += line + "\n";
  }
  return {};
}

// The items of `[a, b]`, of lines that start with a dash, or a lone value, each as it is written.
std::vector<std::string> list_items(const YamlEntry& entry) {
  std::string value;
  std::istringstream lines(entry.lines.substr(entry.lines.find(':') + 1));
  for (std::string line; std::getline(lines, line);) {
    const size_t quote = line.find_last_of("\"'");
    line = line.substr(0, line.find(" #", quote == std::string::npos ? 0 : quote));
    if (const std::string_view kept = trim_blanks(line); !kept.starts_with('#')) {
      value += std::string(kept.starts_with("- ") ? kept.substr(2) : kept) + "\n";
    }
  }
  const bool flow = trim_blanks(value).starts_with('[');
  std::vector<std::string> items(1);
  OpenValue open;
  for (const char letter : value) {
    const bool parts = flow ? open.read(letter) && (letter == '[' || letter == ',' || letter == ']') : letter == '\n';
    if (parts) {
      items.emplace_back();
    } else {
      items.back() += letter == '\n' ? ' ' : letter;
    }
  }
  for (std::string& item : items) item = std::string(trim_blanks(item));
  std::erase_if(items, [](const std::string& item) { return item.empty() || item == "null" || item == "~"; });
  return items;
}

}  // namespace

std::string card_front_matter(const fs::path& source_folder, const std::string& base_model, std::string_view relation) {
  std::vector<std::string> tags = {"mlx", "bitsmith"};
  std::string kept;
  for (const YamlEntry& entry : read_front_matter(source_folder / "README.md")) {
    const std::string& key = entry.key;
    if (key.starts_with("license") || key.starts_with("extra_gated_") || key == "language" || key == "datasets") {
      kept += entry.lines;
    }
    if (key != "tags") continue;
    for (const std::string& tag : list_items(entry)) {
      if (std::ranges::count(tags, unquoted(tag), unquoted) == 0) tags.push_back(tag);
    }
  }
  std::string text = "---\nlibrary_name: mlx\npipeline_tag: text-generation\ntags:\n";
  for (const std::string& tag : tags) text += "- " + tag + "\n";
  if (!base_model.empty())
    text += fmt::format("base_model: {}\nbase_model_relation: {}\n", dump_json(base_model), relation);
  return text + kept + "---\n";
}

}  // namespace bitsmith
