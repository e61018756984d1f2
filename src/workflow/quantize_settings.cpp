#include "workflow/quantize_settings.h"

#include <algorithm>

#include "base/error.h"
#include "checkpoint/side_files.h"
#include "hub/repository.h"
#include "workflow/provenance.h"
#include "workflow/stored_type.h"

namespace bitsmith {

namespace {

std::optional<DType> parse_dtype_flag(const std::optional<std::string>& name) {
  if (!name) return {};
  if (name == "bfloat16") return DType::kBf16;
  if (name == "float16") return DType::kF16;
  if (name == "float32") return DType::kF32;
  fail(ErrorKind::kUsage, "--dtype {}: use bfloat16, float16 or float32", *name);
}

std::optional<Method> parse_method_flags(const QuantizeJob& job) {
  if (!job.method) return job.calibration.empty() ? std::nullopt : std::optional(Method::kCalibrated);
  const std::optional<Method> method = parse_method(*job.method);
  if (!method) fail(ErrorKind::kUsage, "--method {}: use rtn, clip, search or calibrated", *job.method);
  // With a target, the text still serves the measurements.
  if (!job.calibration.empty() && method != Method::kCalibrated && !job.target_bytes && !job.target_bits_per_weight) {
    fail(ErrorKind::kUsage, "--method {} makes no use of --calibration; leave one of them out", *job.method);
  }
  return method;
}

void check_flag_conflicts(const QuantizeJob& job) {
  std::vector<std::string_view> choosers;
  if (job.recipe) choosers.emplace_back("--recipe");
  if (job.bits || job.group_size) choosers.emplace_back(job.bits ? "--bits" : "--group-size");
  if (job.target_bytes) choosers.emplace_back("--target-size");
  if (job.target_bits_per_weight) choosers.emplace_back("--target-bpw");
  if (choosers.size() > 1) {
    fail(ErrorKind::kUsage, "{} and {} both choose the bits; give one, and --set for exceptions", choosers[0],
         choosers[1]);
  }
  if ((job.max_decode_bytes || job.probes || job.probe_tokens) && !job.target_bytes && !job.target_bits_per_weight) {
    fail(ErrorKind::kUsage, "{} needs --target-size or --target-bpw",
         job.max_decode_bytes ? "--max-decode-size"
         : job.probes         ? "--probes"
                              : "--probe-tokens");
  }
  for (const auto& [flag, name] : {std::pair("--repo", job.repo), {"--base-model", job.base_model}}) {
    if (!name || (is_repository_name(*name) && name->find('/') != std::string::npos)) continue;
    fail(ErrorKind::kUsage, "{} {}: that is no name on the hub; write it as OWNER/NAME, in letters, digits and - _ .",
         flag, *name);
  }
  if (job.keep_vision && job.text_only)
    fail(ErrorKind::kUsage, "--keep-vision and --text-only are opposites; give one of them");
  if (job.output.empty() && !job.dry_run)
    fail(ErrorKind::kUsage, "no output was given; name a folder with -o or --output");
  if (job.calibration_tokens && (*job.calibration_tokens < 1 || *job.calibration_tokens > kMaxCalibrationTokens)) {
    fail(ErrorKind::kUsage, "--calibration-tokens is {}; give 1 to {}", *job.calibration_tokens, kMaxCalibrationTokens);
  }
}

}  // namespace

QuantizeSettings::QuantizeSettings(const QuantizeJob& job) : type(parse_dtype_flag(job.dtype)) {
  check_flag_conflicts(job);
  recipe = job.bits || job.group_size
               ? uniform_recipe(job.bits.value_or(4), job.group_size.value_or(64), job.protect_as_mlx_lm)
               : load_recipe(job.recipe.value_or("mixed-4bit"));
  if (const std::optional<Method> method = parse_method_flags(job)) recipe.force_method(*method);
  std::vector<Rule> overrides;
  for (const std::string& text : job.overrides) recipe.rules.push_back(overrides.emplace_back(parse_override(text)));

  const bool calibrates =
      recipe.method == Method::kCalibrated ||
      std::ranges::any_of(recipe.rules, [](const Rule& rule) { return rule.method == Method::kCalibrated; });
  if (job.calibration_tokens && !calibrates) {
    fail(ErrorKind::kUsage, "--calibration-tokens needs --calibration or --method calibrated");
  }
  for (const std::string& file : job.calibration) {
    if (!fs::exists(file)) fail(ErrorKind::kInput, "--calibration {}: there is no such file", file);
    calibration.files.emplace_back(file);
  }
  calibration.tokens = job.calibration_tokens.value_or(0);
  calibration.max_memory = job.max_memory.value_or(0);
  if (job.target_bytes || job.target_bits_per_weight) {
    plan = PlanSettings{.target = {job.target_bytes, job.target_bits_per_weight, job.max_decode_bytes},
                        .method = recipe.method,
                        .type = type,
                        .overrides = overrides,
                        .calibration = calibration};
    plan->max_probes = job.probes;
    plan->tokens = job.probe_tokens.value_or(plan->tokens);
  }
}

int64_t QuantizeSettings::fit_to(const ModelFiles& source, const QuantizeJob& job) {
  if (source.is_affine() && job.bits != kUnquantizedBits) {
    fail(ErrorKind::kInput, "{} is quantized already; start from the model's own release", job.source);
  }

  const Blueprint blueprint = make_blueprint(recipe, source, type);
  Report tower;
  if (job.keep_vision) add_vision_tower(source, blueprint.type, tower);
  if (!plan) return blueprint.bytes() + tower.bytes;
  plan->target.other_bytes = tower.bytes;
  plan->target.other_parameters = tower.parameters;
  return check_plan(source, *plan);
}

void QuantizeSettings::settle_type(const ModelFiles& source, Backend& backend) {
  type = safe_type(source, type, backend);
  if (plan) plan->type = type;
}

Inputs quantize_inputs(const QuantizeJob& job) {
  Inputs inputs;
  inputs.add_model(job.source).add_model(job.adapter.value_or(""));
  inputs.add_files(job.calibration).add_file(job.recipe.value_or(""));
  return inputs;
}

std::vector<std::string> quantize_command(const QuantizeJob& job, const Source& source) {
  std::vector<std::string> words = {"bitsmith", "quantize", source.published_name(), "-o", "OUT"};
  const auto add = [&](const char* flag, const auto& value) {
    if (value) words.insert(words.end(), {flag, fmt::format("{}", *value)});
  };
  if (const std::optional<HubSnapshot> hub = source.hub_origin()) add("--revision", &hub->commit);
  if (job.adapter) add("--adapter", std::optional(published_path(*job.adapter, {&job.source, 1})));
  // A recipe file is not published, but bitsmith.json is, and holds it with the overrides.
  const bool from_file = job.recipe && fs::is_regular_file(*job.recipe);
  add("--recipe", from_file ? std::optional(std::string(kProvenanceName)) : job.recipe);
  add("--bits", job.bits);
  add("--group-size", job.group_size);
  add("--target-size", job.target_bytes);
  add("--target-bpw", job.target_bits_per_weight);
  add("--max-decode-size", job.max_decode_bytes);
  add("--probes", job.probes);
  add("--probe-tokens", job.probe_tokens);
  for (const std::string& text : job.overrides) add("--set", from_file ? nullptr : &text);
  add("--method", job.method);
  if (!job.calibration.empty()) words.emplace_back("--calibration");
  for (const std::string& file : job.calibration) words.push_back(published_path(file, job.calibration));
  add("--calibration-tokens", job.calibration_tokens);
  add("--dtype", job.dtype);
  if (job.keep_vision) words.emplace_back("--keep-vision");
  if (job.text_only) words.emplace_back("--text-only");
  if (job.keep_mtp) words.emplace_back("--keep-mtp");
  add("--repo", job.repo);
  add("--base-model", job.base_model);
  return words;
}

}  // namespace bitsmith
