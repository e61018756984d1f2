#include "report/model_card.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "base/error.h"
#include "base/markup.h"
#include "base/units.h"
#include "base/version.h"

namespace bitsmith {

namespace {

constexpr int64_t kMaxCardBytes = 16'000'000;
constexpr std::string_view kEvaluationStart = "<!-- bitsmith evaluation -->";
constexpr std::string_view kEvaluationEnd = "<!-- end of bitsmith evaluation -->";

// The entries of the source's front matter that also hold for a quantized copy, with their list items.
std::string inherited_front_matter(const fs::path& source_folder) {
  const fs::path path = source_folder / "README.md";
  if (!fs::is_regular_file(path) || fs::file_size(path) > kMaxCardBytes) return {};
  std::string text = read_file(path, kMaxCardBytes);
  std::erase(text, '\r');
  if (text.starts_with("\xEF\xBB\xBF")) text.erase(0, 3);
  const size_t end = text.find("\n---");
  if (!text.starts_with("---\n") || end == std::string::npos) return {};

  std::string kept;
  bool keeping = false;
  for (size_t start = 4; start <= end; start = text.find('\n', start) + 1) {
    const std::string_view line = std::string_view(text).substr(start, text.find('\n', start) + 1 - start);
    const std::string_view key = line.substr(0, line.find(':'));
    if (!line.starts_with(' ') && !line.starts_with("- ")) {
      keeping = key == "license" || key == "license_name" || key == "license_link" || key == "language";
    }
    if (keeping) kept += line;
  }
  return kept;
}

// A class whose tensors differ may have no single value.
std::string card_cell(const Json& entry, const char* key) {
  if (!entry.contains(key) || entry[key].is_null()) return "-";
  if (entry[key].is_number()) return fmt::format("{:.3g}", entry[key].get<double>());
  return entry[key].is_string() ? entry[key].get<std::string>() : dump_json(entry[key]);
}

Table card_recipe_table(const Json& classes) {
  Table table{{"Class", "Parameters", "Bits", "Group", "Method", "Relative RMS error"}};
  for (const auto& [name, entry] : classes.items()) {
    const bool measured = entry.contains("relative_rms") && entry["relative_rms"].is_number();
    table.push_back({name, format_count(entry.value("parameters", int64_t{0})), card_cell(entry, "bits"),
                     card_cell(entry, "group_size"), card_cell(entry, "method"),
                     measured ? fmt::format("{:.2f}%", 100 * entry["relative_rms"].get<double>()) : "-"});
  }
  return table;
}

}  // namespace

std::string render_model_card(const ModelCard& card) {
  const std::string name = escape_markdown(card.source);
  const double bits = card.report.value("bits_per_weight", 0.0);

  std::string text = "---\nlibrary_name: mlx\npipeline_tag: text-generation\ntags:\n- mlx\n- bitsmith\n";
  // The hub refuses a base_model that is not one of its names.
  if (card.from_hub) text += fmt::format("base_model: {}\nbase_model_relation: quantized\n", dump_json(card.source));
  text += inherited_front_matter(card.source_folder) + "---\n\n";
  text += fmt::format("# {}, {:.2f} bits per weight\n\n", name, bits);
  text += fmt::format("A stock MLX checkpoint of {}, made with bitsmith {}. Its tensors take {} ({} bytes).\n\n", name,
                      version(), format_size(card.report.value("bytes", int64_t{0})),
                      format_count(card.report.value("bytes", int64_t{0})));
  text += "## Use\n\n    mlx_lm.generate --model THIS_MODEL --prompt \"Hello\"\n\n";
  text += "## Recipe\n\n" + markdown_table(card_recipe_table(card.report.at("classes")));
  text += "\n## Make it again\n\n    " + shell_command(card.command) + "\n\n";
  text += fmt::format(
      "{}\n## Evaluation\n\nNone yet. To measure this model and write the figures here:\n\n"
      "    bitsmith eval THIS_MODEL --teacher SOURCE --update-card\n\n{}\n",
      kEvaluationStart, kEvaluationEnd);
  return text;
}

void write_card_evaluation(const fs::path& folder, std::string_view markdown) {
  const fs::path path = folder / "README.md";
  std::string text = fs::exists(path) ? read_file(path, kMaxCardBytes) : "";
  const std::string section = fmt::format("{}\n## Evaluation\n\n{}\n{}", kEvaluationStart, markdown, kEvaluationEnd);
  const size_t start = text.rfind(kEvaluationStart);
  const size_t end = text.find(kEvaluationEnd, start);
  if (end == std::string::npos) {
    text += (text.empty() ? "" : "\n") + section + "\n";
  } else {
    text.replace(start, end + kEvaluationEnd.size() - start, section);
  }
  write_file(path, text);
}

}  // namespace bitsmith
