#include <map>

#include "base/log.h"
#include "base/units.h"
#include "corpus/text_reader.h"
#include "eval/eval_budget.h"
#include "eval/text_overlap.h"
#include "job/mlx_lm_build.h"
#include "job/provenance.h"
#include "job/steps/steps.h"

namespace bitsmith {

namespace {

// The widths of mlx-lm's builds, each once, with the outputs that they are nearest to.
std::map<int, std::vector<Output*>> mlx_lm_builds(Job& job) {
  std::map<int, std::vector<Output*>> plain;
  for (Output& output : job.outputs) {
    const std::vector<int> widths = mlx_lm_bits_near(job.files(), output.budget_bytes - output.limits.other_bytes);
    plain[widths.front()].push_back(&output);
    plain.try_emplace(widths.back());
  }
  return plain;
}

EvalLoad scoring_load(Job& job) {
  EvalLoad load = eval_load(job.held_out.passages);
  load.tokens += job.held_out_to_write;
  load.scored_tokens += job.held_out_to_write / 2;
  if (job.held_out_to_write > 0) load.longest = std::max(load.longest, job.eval_settings.context);
  load.models = std::ssize(job.outputs) + std::ssize(job.scored->models());
  // Opening the models takes a moment, so `eval` does it here only where their sizes matter.
  const Options& options = job.options;
  if (options.models &&
      (options.is(cmd::kBuild) || options.dry_run || options.max_memory || job.needs.download_bytes > 0)) {
    load.largest_bytes = job.scored->check(*options.source, job.files(),
                                           TextReader(job.files().folder(), job.files().config().vocab).tokenizer());
  }
  // Each of mlx-lm's builds keeps its embedding and head, and the widest has the largest layer.
  std::vector<int64_t> layers(job.files().config().layer_count());
  for (const auto& [bits, beside] : mlx_lm_builds(job)) {
    ++load.models;
    std::ranges::fill(layers, 0);
    for (const TensorChoice& choice : make_blueprint(mlx_lm_recipe(bits), job.files()).tensors) {
      (choice.tensor.layer == kOutsideLayers ? load.held_bytes : layers[choice.tensor.layer]) += choice.bytes();
    }
  }
  load.held_bytes += std::ranges::max(layers);
  return load;
}

// Each model's float pass, a chunk at a time, and its logits for the tokens that are scored.
Work scoring_work(const ModelFiles& source, const EvalLoad& load, size_t mlx_lm_count) {
  const ModelConfig& config = source.config();
  const double chunks = real(ceil_div(load.tokens, SweepOptions().chunk_rows)), weights = parameter_count(source);
  const double pass = (real(load.tokens) * real(config.body_multiply_adds()) +
                       real(load.scored_tokens) * config.vocab * (config.hidden + kLogitCost)) /
                          kProductEfficiency +
                      chunks * kWeightReadCost * weights;
  const double rounded = static_cast<double>(mlx_lm_count) * weights;
  return {.products = real(load.models + 1) * pass + kStoreCost * rounded, .rounded = rounded};
}

void evaluate_models(Job& job) {
  std::vector<NamedModel> models;
  for (Output& output : job.outputs) {
    models.push_back({output.path, output.weights.path(), {}, output.identity});
    output.scores = models.size();
  }
  for (const auto& [bits, beside] : mlx_lm_builds(job)) {
    models.push_back({fmt::format("mlx-lm {}-bit", bits),
                      {},
                      std::make_shared<MlxLmBuild>(job.files(), bits, job.backend),
                      fmt::format("plain {} {}", bits, job.source_key)});
    for (Output* output : beside) output->mlx_lm_scores = models.size();
  }
  for (const NamedModel& model : job.scored->models()) {
    warn_of_calibration_text(model.name, model.path, *job.options.text);
    models.push_back(model);
  }
  int64_t windows = 0;
  for (const TextResult& text : job.held_out.texts) windows += text.windows;
  if (job.calibrates) job.calibrated_share = share_also_in(job.held_out.passages, windows, job.text);
  if (job.calibrated_share >= kNotableOverlap) {
    warn("{:.0f}% of the scored text is also calibration text, which flatters the build; give other --text",
         100 * job.calibrated_share);
  }

  EvalSettings& settings = job.eval_settings;
  for (const Activations choice : {Activations::kInt8, Activations::kBf16}) {
    if (*job.options.activations == activations_name(choice)) settings.activations = choice;
  }
  if (!job.outputs.empty()) {
    // Each pass has its own key and hash there.
    const StepFolder passes = job.work->step("passes", {});
    passes.save(Json::object());
    settings.cache_folders.push_back(settings.sweep.spill_folder = passes.path());
  }
  settings.cache_folders.push_back(job.cache_folder());
  job.evaluation =
      evaluate(job.backend, {*job.options.source, {}, {}, job.source_key}, job.files(), models, job.held_out, settings);
}

}  // namespace

void score(Job& job) {
  const EvalLoad load = scoring_load(job);
  EvalBudget budget = budget_evaluation(job.files(), load, job.memory_limit, job.threads());
  job.eval_settings.sweep = budget.sweep;
  // The work folder keeps the passes too.
  if (!job.outputs.empty())
    budget.footprint.disk += (load.models + 1) * kFloatBytes * job.files().config().hidden * load.scored_tokens;
  job.phases.push_back({"evaluate",
                        fmt::format("the teacher and {} more on {} tokens", load.models, format_count(load.tokens)),
                        scoring_work(job.files(), load, mlx_lm_builds(job).size()),
                        budget.footprint,
                        0,
                        "evaluating",
                        {},
                        [&job] { evaluate_models(job); }});
}

}  // namespace bitsmith
