#include "report/model_card.h"

#include <nlohmann/json.hpp>

#include "base/error.h"
#include "base/markup.h"
#include "base/units.h"
#include "checkpoint/model_names.h"
#include "report/front_matter.h"

namespace bitsmith {

namespace {

constexpr std::string_view kEvaluationStart = "<!-- bitsmith evaluation -->";
constexpr std::string_view kEvaluationEnd = "<!-- end of bitsmith evaluation -->";

std::string text_at(const Json& object, const char* key) { return object.value(key, std::string()); }

int64_t count_at(const Json& object, const char* key) { return object.at(key).get<int64_t>(); }

// Indented, so that nothing in it can end the block.
std::string code_line(const std::vector<std::string>& words) { return "    " + shell_command(words) + "\n"; }

// The hub refuses a base_model that is not one of its names.
std::string base_model_of(const Json& provenance) {
  if (provenance.contains("base_model")) return text_at(provenance, "base_model");
  return provenance.contains("source_revision") ? text_at(provenance, "source") : "";
}

std::string introduction(const Json& provenance) {
  const Json& report = provenance.at("report");
  const std::string base = base_model_of(provenance), source = base.empty() ? text_at(provenance, "source") : base;
  const std::string repo = text_at(provenance, "repo");
  const double bits = report.value("text_bits_per_weight", report.at("bits_per_weight")).get<double>();
  const std::string adapter = provenance.contains("adapter") ? " + " + text_at(provenance["adapter"], "name") : "";
  const std::string title = repo.empty() ? fmt::format("{}{}, {:.2f} bits per weight", source, adapter, bits)
                                         : repo.substr(repo.find('/') + 1);
  std::string origin = escape_markdown(source);
  if (!base.empty()) origin = fmt::format("[{}](https://huggingface.co/{})", origin, base);
  if (provenance.contains("adapter")) {
    origin += fmt::format(" with the adapter {} merged in", escape_markdown(text_at(provenance["adapter"], "name")));
  }
  const Json& memory = provenance.at("running_memory");
  return fmt::format(
      "# {}\n\nA stock MLX checkpoint of {}, at {:.2f} bits per weight. It takes **{}**{}, and needs about **{}** of "
      "memory with {} tokens of context.\n\n",
      escape_markdown(title), origin, bits, format_size(count_at(report, "bytes")),
      report.contains("vision")
          ? fmt::format(", of which {} is the vision tower", format_size(count_at(report["vision"], "bytes")))
          : "",
      format_size(count_at(memory, "bytes")), format_count(count_at(memory, "context")));
}

std::string headline(const CardEvaluation& evaluation, const Json& provenance) {
  Table table{{"Build", "Size", "KL (lower is better)", "Top-1 agreement"}};
  const auto add = [&](const CardScore& score) {
    table.push_back({score.name, format_size(score.bytes), fmt::format("{:.4f}", score.kl),
                     fmt::format("{:.1f}%", 100 * score.top1_agreement)});
  };
  add(evaluation.model);
  add(evaluation.plain);
  for (const CardScore& other : evaluation.others) add(other);
  std::string text = markdown_table(table) + "\n";
  if (evaluation.plain.kl > 0) {
    text +=
        fmt::format("Its KL is **{:.2f}** times that of {}, the plain `mlx_lm.convert -q` build of the nearest size. ",
                    evaluation.model.kl / evaluation.plain.kl, escape_markdown(evaluation.plain.name));
  }
  const double seen = provenance.value("scored_text_in_calibration", 0.0);
  return text + fmt::format(
                    "KL is how far a build's next-token probabilities are from the unquantized model's, where 0 is the "
                    "same. Top-1 agreement is how often both find the same token likeliest. They were measured on {}, "
                    "{}.\n\n![KL against size]({})\n\n",
                    escape_markdown(evaluation.text),
                    seen > 0
                        ? fmt::format("{:.0f}% of which calibration read too, so they flatter this model", 100 * seen)
                        : "which calibration did not read",
                    kCardChartName);
}

std::string usage(const std::string& repo) {
  const std::string model = repo.empty() ? "." : repo;
  return fmt::format(R"(## Use

{}```sh
pip install mlx-lm
mlx_lm.generate --model {} --prompt "Hello"
```

```python
from mlx_lm import generate, load

model, tokenizer = load("{}")
prompt = "Hello"
if tokenizer.chat_template is not None:
    prompt = tokenizer.apply_chat_template([{{"role": "user", "content": prompt}}], add_generation_prompt=True)
print(generate(model, tokenizer, prompt=prompt))
```

)",
                     repo.empty() ? "In the model's folder:\n\n" : "", model, model);
}

std::string loader_section(const Json& provenance) {
  std::string text;
  for (const Json& line : provenance.value("loaders", Json::array()))
    text += "- " + escape_markdown(line.get<std::string>()) + "\n";
  return text.empty() ? "" : "## Limits of loaders\n\n" + text + "\n";
}

// Every form with its share of the class: "4/64 (90%), 6/32 (10%)".
std::string stored_forms(const Json& entry) {
  const auto form = [](const Json& width) {
    return dump_json(width.at("bits")) + (width.contains("group_size") ? "/" + dump_json(width["group_size"]) : "");
  };
  if (!entry.contains("widths")) return form(entry);
  std::string text;
  for (const Json& width : entry["widths"]) {
    const double share = 100 * width.at("parameters").get<double>() / entry.at("parameters").get<double>();
    text += fmt::format("{}{} ({:.{}f}%)", text.empty() ? "" : ", ", form(width), share, share < 1 ? 1 : 0);
  }
  return text;
}

std::string recipe_section(const Json& provenance) {
  // Calibration raises the weights' error to lower the output's, so there the figure would mislead.
  const bool with_errors = !provenance.contains("calibration");
  Table table{{"Class", "Parameters", "Bits per weight", "Bits/group size", "Method"}};
  if (with_errors) table[0].emplace_back("Relative RMS error");
  for (const auto& [name, entry] : provenance.at("report").at("classes").items()) {
    table.push_back({name, format_count(count_at(entry, "parameters")),
                     fmt::format("{:.2f}", 8 * entry.at("bytes").get<double>() / entry.at("parameters").get<double>()),
                     stored_forms(entry), entry.value("method", "-")});
    if (with_errors) table.back().push_back(fmt::format("{:.2f}%", 100 * entry.value("relative_rms", 0.0)));
  }
  return fmt::format(
      "## Bits\n\n{}Bits per weight count the scales and biases.\n\n{}\n",
      provenance.contains("plan") ? "Each tensor's bits were chosen by the KL that it was measured to cost. " : "",
      markdown_table(table));
}

std::string calibration_section(const Json& provenance) {
  if (!provenance.contains("calibration")) return {};
  const Json& calibration = provenance["calibration"];
  std::string text =
      fmt::format("## Calibration\n\nThe rounding was fitted, layer by layer, to {} tokens in {} pieces",
                  format_count(count_at(calibration, "tokens")), format_count(count_at(calibration, "sequences")));
  if (!provenance.contains("calibration_files")) {
    return text + fmt::format(": answers by {} to bitsmith's built-in prompts.\n\n",
                              escape_markdown(provenance.value("calibration_writer", "the model itself")));
  }
  Table table{{"File", "Size", "SHA-256"}};
  for (const Json& file : provenance["calibration_files"]) {
    table.push_back({text_at(file, "name"), format_size(count_at(file, "bytes")), text_at(file, "sha256")});
  }
  return text +
         (table.size() > 1 ? " of these files.\n\n" + markdown_table(table) + "\n" : " of text from a pipe.\n\n");
}

std::string other_files(const Json& provenance) {
  Table table{{"Other input", "SHA-256"}};
  Json files = Json::array();
  for (const auto& [key, list] : provenance.items()) {
    if (key.ends_with("_files") && key != "calibration_files") files.insert(files.end(), list.begin(), list.end());
  }
  if (provenance.contains("adapter")) files.push_back(provenance["adapter"]);
  for (const Json& file : files) table.push_back({text_at(file, "name"), text_at(file, "sha256")});
  return files.empty() ? "" : markdown_table(table) + "\n";
}

std::string evaluation_section(std::string_view markdown) {
  return fmt::format("{}\n## Evaluation\n\n{}\n{}", kEvaluationStart, markdown, kEvaluationEnd);
}

std::string how_to_evaluate(const Json& provenance) {
  std::vector<std::string> words = {"bitsmith",     "eval", ".", "--teacher", text_at(provenance, "source"),
                                    "--update-card"};
  if (provenance.contains("adapter")) words.insert(words.end(), {"--adapter", text_at(provenance["adapter"], "name")});
  return "None yet. To measure this model and write the figures here, run this in its folder:\n\n" + code_line(words);
}

}  // namespace

std::string render_model_card(const Json& provenance, const fs::path& source_folder,
                              const std::optional<CardEvaluation>& evaluation) {
  // Beside a source from the hub, another --base-model names the fine-tune itself.
  const bool tuned = provenance.contains("adapter") && (!provenance.contains("source_revision") ||
                                                        base_model_of(provenance) == text_at(provenance, "source"));
  std::string text = card_front_matter(source_folder, base_model_of(provenance), tuned ? "finetune" : "quantized",
                                       provenance.at("report").contains("vision"));
  text += "\n" + introduction(provenance) + (evaluation ? headline(*evaluation, provenance) : "");
  text += usage(text_at(provenance, "repo")) + loader_section(provenance) + recipe_section(provenance) +
          calibration_section(provenance);
  text += fmt::format(
      "## Make it again\n\nWith bitsmith {} on a processor of the same instruction set, this gives the same weights. "
      "Any "
      "file or folder that it names must be in the working folder.\n\n{}\n",
      text_at(provenance, "bitsmith"), code_line(provenance.at("command").get<std::vector<std::string>>()));
  text += other_files(provenance);
  // The headline rests on the evaluation, so a later evaluation is added below it and does not replace it.
  return text + (evaluation ? "## Proof\n\n" + evaluation->tables : evaluation_section(how_to_evaluate(provenance))) +
         "\n";
}

void write_card_evaluation(const fs::path& folder, std::string_view markdown) {
  const fs::path path = folder / "README.md";
  std::string text = fs::exists(path) ? read_file(path, kMaxCardBytes) : "";
  const std::string section = evaluation_section(markdown);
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
