#include "job/option_rules.h"

#include <algorithm>
#include <sstream>

#include "base/error.h"
#include "base/log.h"
#include "base/open_files.h"
#include "base/safe_write.h"
#include "base/strings.h"
#include "base/units.h"
#include "checkpoint/side_files.h"
#include "corpus/text_reader.h"
#include "hub/repository.h"

namespace bitsmith {

namespace {

constexpr size_t kMaxBuildTargets = 16;

double parse_bits_per_weight(const std::string& text) {
  std::istringstream stream(text);
  stream.imbue(std::locale::classic());
  if (double bits = 0; stream >> bits && stream.eof() && bits > 0) return bits;
  fail(ErrorKind::kUsage, "--target-bpw: '{}' is not a number above 0; write it like 4.5, with spaces between several",
       text);
}

void refuse_together(std::initializer_list<const Option*> options, std::string_view reason) {
  std::vector<std::string_view> given;
  for (const Option* option : options) {
    if (*option) given.push_back(option->flag());
  }
  if (given.size() > 1) fail(ErrorKind::kUsage, "{} and {} {}", given[0], given[1], reason);
}

void check_conflicts(const Job& job) {
  const Options& options = job.options;
  for (const Option* option : options.all()) {
    if (option->traits.required && !*option) fail(ErrorKind::kUsage, "{} is required", option->flag());
  }
  refuse_together(
      {&options.recipe, options.bits ? &options.bits : &options.group_size, &options.target_size, &options.target_bpw},
      "both choose the bits; give one, and --set for exceptions");
  refuse_together({&options.keep_vision, &options.text_only}, "are opposites; give one of them");
  refuse_together({&options.quantize, &options.dequantize}, "are opposites; give one of them");
  if (options.is(cmd::kBuild | cmd::kPlan) && !job.plans()) {
    fail(ErrorKind::kUsage, "give one of --target-size and --target-bpw, such as --target-bpw 4.5");
  }
  for (const Option* option :
       std::initializer_list<const Option*>{&options.max_decode_size, &options.probes, &options.probe_tokens}) {
    if (*option && !job.plans()) fail(ErrorKind::kUsage, "{} needs --target-size or --target-bpw", option->flag());
  }
  if (options.probes)
    require_open_files(static_cast<int>(*options.probes), fmt::format("--probes {}", *options.probes));
  if (options.is(Options::kWriting | cmd::kConvert) && (*options.output).empty() && !options.dry_run) {
    fail(ErrorKind::kUsage, "no output was given; name a folder with -o or --output");
  }
  if (options.chart && options.tasks && !options.text)
    fail(ErrorKind::kUsage, "--chart shows KL, which tasks do not give; add --text");
}

void choose_recipe(Job& job) {
  Options& options = job.options;
  const bool converts = options.is(cmd::kConvert);
  if (converts && !options.quantize) {
    if (options.bits || options.group_size || options.method) warn("without -q nothing is quantized");
    job.recipe = uniform_recipe(kUnquantizedBits, 64);
  } else if (converts || options.bits || options.group_size) {
    job.recipe = uniform_recipe(static_cast<int>(*options.bits), static_cast<int>(*options.group_size), converts);
  } else {
    job.recipe = load_recipe(*options.recipe);
  }
  if (options.method && (options.quantize || !converts)) {
    job.recipe.force_method(parse_method(*options.method).value());
  } else if (options.calibration || options.is(cmd::kBuild)) {
    job.recipe.force_method(Method::kCalibrated);
  }
  for (const std::string& text : *options.overrides)
    job.recipe.rules.push_back(job.overrides.emplace_back(parse_override(text)));
  if (options.dtype)
    job.type = *options.dtype == "bfloat16" ? DType::kBf16 : *options.dtype == "float16" ? DType::kF16 : DType::kF32;

  const bool calibrates =
      job.recipe.method == Method::kCalibrated ||
      std::ranges::any_of(job.recipe.rules, [](const Rule& rule) { return rule.method == Method::kCalibrated; });
  // With a target, the text still serves the measurements.
  if (options.calibration && !calibrates && !job.plans()) {
    fail(ErrorKind::kUsage, "--method {} makes no use of --calibration; leave one of them out", *options.method);
  }
  if (options.calibration_tokens && !calibrates)
    fail(ErrorKind::kUsage,
         "--calibration-tokens needs the calibrated method; give --method calibrated, or leave it out");
  if (options.effort && !calibrates && !job.plans())
    fail(ErrorKind::kUsage,
         "--effort needs a target or the calibrated method; give --method calibrated, or leave it out");
  const bool lacks_text =
      (!options.calibration && (calibrates || job.plans())) || (options.is(cmd::kBuild) && !options.text);
  if (options.writer && !lacks_text) {
    fail(ErrorKind::kUsage, "--writer has nothing to write, since the text is given or not needed; leave it out");
  }
}

void list_outputs(Job& job) {
  const Options& options = job.options;
  if (options.is(cmd::kEval)) return;
  const Words targets = !job.plans() ? Words{""} : options.target_size ? *options.target_size : *options.target_bpw;
  if (targets.size() > kMaxBuildTargets)
    fail(ErrorKind::kUsage, "{} targets were given; give at most {}", targets.size(), kMaxBuildTargets);
  for (const Options::Text* option : {&options.output, &options.repo}) {
    if (targets.size() == 1 || !*option || (**option).find("{}") != std::string::npos) continue;
    fail(ErrorKind::kUsage, "{0} {1}: several targets need {{}} in it, to stand for each; write {0} '{1}-{{}}'",
         option->flag(), **option);
  }
  for (std::string target : targets) {
    std::erase(target, ' ');
    if (std::ranges::count(job.outputs, target, &Output::target) > 0)
      fail(ErrorKind::kUsage, "the target {} was given twice; give each once", target);
    const auto filled = [&](const std::string& pattern) {
      return options.is(cmd::kBuild) ? replaced(pattern, "{}", target) : pattern;
    };
    Output& output = job.outputs.emplace_back(Output{target, filled(*options.output), filled(*options.repo)});
    if (options.target_size) output.limits.bytes = parse_size(target, "--target-size");
    if (options.target_bpw) output.limits.bits_per_weight = parse_bits_per_weight(target);
    output.limits.max_decode_bytes = options.max_decode_size.number();
    for (const auto& [flag, name] : {std::pair("--repo", output.repo), {"--base-model", *options.base_model}}) {
      if (name.empty() || (is_repository_name(name) && name.find('/') != std::string::npos)) continue;
      fail(ErrorKind::kUsage, "{} {}: that is no name on the hub; write it as OWNER/NAME, in letters, digits and - _ .",
           flag, name);
    }
    for (const std::string& model : *options.models) {
      if (output.path.empty() || !fs::is_directory(model) || !lies_in(output.path, model)) continue;
      fail(ErrorKind::kUsage, "--output {} lies in {}, which is only compared; write somewhere else", output.path,
           model);
    }
  }
}

void check_input_files(const Options& options) {
  for (const Option* option : options.all()) {
    for (const std::string& file : option->files()) {
      if (!fs::exists(file)) fail(ErrorKind::kInput, "{} {}: that file does not exist", option->flag(), file);
      if (fs::is_directory(file))
        fail(ErrorKind::kInput, "{} {} is a folder; name the files in it", option->flag(), file);
      if (fs::is_regular_file(file) || !options.is(cmd::kBuild)) continue;
      fail(ErrorKind::kUsage, "{} is a pipe, which the card cannot name and a rerun cannot read; save it to a file",
           file);
    }
  }
}

}  // namespace

void apply_option_rules(Job& job) {
  check_conflicts(job);
  choose_recipe(job);
  list_outputs(job);
  check_input_files(job.options);
}

bool takes_card(const Options& options, const std::string& model) {
  std::error_code absent;
  return fs::is_regular_file(fs::path(model) / kProvenanceName, absent) && !is_same_file(model, *options.source);
}

void check_cards(const Job& job) {
  const Options& options = job.options;
  for (const std::string& model : *options.models) {
    if (!options.update_card || !takes_card(options, model)) continue;
    // A card that is a link is replaced, not written through.
    for (const fs::path name : {std::string_view(kCardName), std::string_view(kCardChartName), kProvenanceName}) {
      const fs::path card = model / name;
      job.inputs.check_output_file(card, fmt::format("--update-card: {}", card.string()));
      if (fs::exists(card) && !fs::is_regular_file(card))
        fail(ErrorKind::kInput, "--update-card: {} is not a plain file; move it", card.string());
      check_replaceable(card);
    }
  }
}

void check_result_files(const Job& job) {
  if (!job.team().leads()) return;
  const Options& options = job.options;
  const auto check = [&](const Options::Text& file) {
    return check_output_file(*file, file.flag(), job.inputs, static_cast<bool>(options.overwrite));
  };
  const fs::path recipe = options.is(cmd::kPlan) && options.output ? check(options.output) : fs::path();
  if (options.chart && is_same_file(check(options.chart), recipe)) {
    fail(ErrorKind::kUsage, "--chart and --output are both {}; give two names", *options.chart);
  }
}

}  // namespace bitsmith
