#include "report/model_card.h"

#include <nlohmann/json.hpp>

#include "base/error.h"
#include "base/markup.h"
#include "base/strings.h"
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

// By default macOS lets the GPU take about two thirds of the memory up to 32 GB, and three quarters of more.
std::string smallest_mac(int64_t running_memory) {
  for (const int64_t gigabytes : {8, 16, 24, 32, 36, 48, 64, 96, 128, 192, 256, 512}) {
    const int64_t bytes = gigabytes << 30;
    if (running_memory <= (gigabytes <= 32 ? bytes / 3 * 2 : bytes / 4 * 3)) return fmt::format("{} GB", gigabytes);
  }
  return "over 512 GB";
}

std::string score_table(std::vector<CardScore> scores) {
  const std::string own = scores.front().name;
  std::ranges::stable_sort(scores, {}, &CardScore::bytes);
  std::string text =
      "| Build | Size | KL (lower is better) | Top-1 agreement | Smallest Mac |\n| --- | ---: | ---: | ---: | ---: |\n";
  for (const CardScore& score : scores) {
    std::string name = escape_markdown(score.name);
    if (!score.repo.empty()) name = fmt::format("[{}](https://huggingface.co/{})", name, score.repo);
    text += fmt::format("| {} | {} | {:.4f} | {:.1f}% | {} |\n", score.name == own ? "**" + name + "**" : name,
                        format_size(score.bytes), score.kl, 100 * score.top1_agreement,
                        score.running_memory > 0 ? smallest_mac(score.running_memory) : "");
  }
  return text;
}

std::string headline(const CardEvaluation& evaluation) {
  std::string text = score_table(evaluation.scores) + "\n";
  if (evaluation.baseline && evaluation.scores[*evaluation.baseline].kl > 0) {
    const CardScore& baseline = evaluation.scores[*evaluation.baseline];
    text += fmt::format(
        "Its KL is **{:.2f}** times that of {}, which rounds every weight to the narrowest width that is at least this "
        "size. ",
        evaluation.scores.front().kl / baseline.kl, escape_markdown(baseline.name));
  }
  const double seen = evaluation.calibrated_share;
  return text + fmt::format(
                    "KL is how far a build's next-token probabilities are from {}, where 0 is the "
                    "same. Top-1 agreement is how often both find the same token likeliest. They were measured on "
                    "{}{}.\n\n![KL against size]({})\n\n",
                    evaluation.teacher_is_quantized ? "those of another quantized build" : "the unquantized model's",
                    escape_markdown(evaluation.text),
                    seen < 0 ? ""
                    : seen > 0
                        ? fmt::format(", {:.0f}% of which calibration read too, so they flatter this model", 100 * seen)
                        : ", which calibration did not read",
                    kCardChartName);
}

// The flags of a loader's generate command for what the source's makers advise.
std::string sampling_flags(const Json& provenance, const char* temperature_flag) {
  std::string flags;
  for (const auto& [key, flag] :
       {std::pair("temperature", temperature_flag), {"top_p", "--top-p"}, {"top_k", "--top-k"}, {"min_p", "--min-p"}}) {
    if (const Json& value = member_or_null(member_or_null(provenance, "sampling"), key); value.is_number())
      flags += fmt::format(" {} {}", flag, dump_json(value));
  }
  return flags;
}

std::string sampling_advice(const Json& provenance) {
  std::string text;
  for (const auto& [key, value] : member_or_null(provenance, "sampling").items())
    text += fmt::format("{}`{}` {}", text.empty() ? "" : ", ", key, dump_json(value));
  return text.empty() ? "" : fmt::format("The source's `generation_config.json` advises {}.\n\n", text);
}

std::string usage(const Json& provenance) {
  const std::string repo = text_at(provenance, "repo");
  const std::string model = repo.empty() ? "." : repo;
  const std::string_view where = repo.empty() ? "In the model's folder:\n\n" : "";
  if (member_or_null(provenance, "only_in_mlx_vlm") == true) {
    return fmt::format(
        "## Use\n\n{}```sh\npip install mlx-vlm\nmlx_vlm.generate --model {} --prompt \"Hello\"{}\n```\n\n{}", where,
        model, sampling_flags(provenance, "--temperature"), sampling_advice(provenance));
  }
  return fmt::format(R"(## Use

{}```sh
pip install mlx-lm
mlx_lm.generate --model {} --prompt "Hello"{}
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
                     where, model, sampling_flags(provenance, "--temp"), model) +
         sampling_advice(provenance);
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

std::string thin_calibration(const Json& calibration) {
  int64_t unreached = 0, rare = 0;
  for (const Json& layer : calibration.at("experts")) {
    unreached += count_at(layer, "unreached");
    rare += count_at(layer, "rare");
  }
  constexpr int64_t kFewTokens = 8192;
  std::string text = count_at(calibration, "tokens") < kFewTokens
                         ? fmt::format("It had under {} tokens. ", format_count(kFewTokens))
                         : "";
  if (unreached + rare > 0) {
    text += fmt::format(
        "Over all layers, experts that no token reached: {}; that fewer tokens reached than a quarter of their inputs: "
        "{}. ",
        format_count(unreached), format_count(rare));
  }
  if (const int64_t matrices = count_at(calibration, "uncalibrated_matrices"); matrices > 0) {
    text += fmt::format("Matrices that were rounded without calibration: {}. ", format_count(matrices));
  }
  return text.empty() ? "" : fmt::format("**The calibration was thin.** {}\n\n", trimmed(text));
}

std::string calibration_section(const Json& provenance) {
  if (!provenance.contains("calibration")) return {};
  const Json& calibration = provenance["calibration"];
  Table table{{"File", "Size", "SHA-256"}};
  for (const Json& file : member_or_null(provenance, "calibration_files")) {
    table.push_back({text_at(file, "name"), format_size(count_at(file, "bytes")), text_at(file, "sha256")});
  }
  std::string origin = table.size() > 1                           ? "these files"
                       : provenance.contains("calibration_files") ? "text from a pipe"
                                                                  : "";
  if (provenance.contains("calibration_builtin")) {
    origin =
        "the model-written text that comes with bitsmith (prose, code, data, thirty languages, chats and tool loops)" +
        (origin.empty() ? "" : ", and " + origin);
  } else if (origin.empty()) {
    origin = fmt::format("answers by {} to bitsmith's built-in prompts",
                         escape_markdown(provenance.value("calibration_writer", "the model itself")));
  }
  return fmt::format("## Calibration\n\nThe rounding was fitted, layer by layer, to {} tokens of {}.\n\n{}{}",
                     format_count(count_at(calibration, "tokens")), origin,
                     table.size() > 1 ? markdown_table(table) + "\n" : "", thin_calibration(calibration));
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

std::string evaluation_section(const CardEvaluation& evaluation) {
  return evaluation_section(fmt::format("{}<details>\n<summary>All figures</summary>\n\n{}\n</details>\n",
                                        headline(evaluation), evaluation.tables));
}

// Removes from `start` up to `end`, or up to the card's end if that is missing. Returns the place.
size_t cut_out(std::string& card, std::string_view start, std::string_view end, bool with_end) {
  const size_t first = card.rfind(start);
  if (first == std::string::npos) return first;
  const size_t last = card.find(end, first + start.size());
  if (last == std::string::npos && with_end) return last;
  card.erase(first, last == std::string::npos ? last : last + (with_end ? end.size() : 0) - first);
  return first;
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
  text += "\n" + introduction(provenance) + (evaluation ? evaluation_section(*evaluation) + "\n\n" : "");
  text += usage(provenance) + loader_section(provenance) + recipe_section(provenance) + calibration_section(provenance);
  const std::string device = escape_markdown(text_at(provenance, "device"));
  const bool on_one_cpu =
      device.empty() || (device.starts_with("the CPU") && device.find(" and ") == std::string::npos);
  text += fmt::format(
      "## Make it again\n\n{}With bitsmith {}{}. Any file or folder that it names must be in the working "
      "folder.\n\n{}\n",
      device.empty() ? "" : "It was made on " + device + ". ", text_at(provenance, "bitsmith"),
      on_one_cpu ? " on a processor of the same instruction set, this gives the same weights"
                 : ", this repeats the build, though the last bits of its products may vary and change some weights",
      code_line(provenance.at("command").get<std::vector<std::string>>()));
  text += other_files(provenance);
  return evaluation ? text.substr(0, text.size() - 1) : text + evaluation_section(how_to_evaluate(provenance)) + "\n";
}

std::string with_evaluation(std::string card, const CardEvaluation& evaluation) {
  size_t place = cut_out(card, kEvaluationStart, kEvaluationEnd, true);
  // Stored cards of bitsmith 0.1's `build` have no marks around their headline and their tables.
  cut_out(card, "## Proof\n\nTeacher: ", "\n## ", false);
  place = std::min(place, cut_out(card, "| Build | Size | KL (lower is better) | Top-1 agreement |\n",
                                  fmt::format("]({})", kCardChartName), true));
  if (place > card.size()) return card + (card.empty() ? "" : "\n") + evaluation_section(evaluation) + "\n";
  return card.insert(place, evaluation_section(evaluation));
}

}  // namespace bitsmith
