#include <set>

#include "base/log.h"
#include "base/units.h"
#include "corpus/text_reader.h"
#include "eval/eval_budget.h"
#include "eval/text_overlap.h"
#include "job/option_rules.h"
#include "job/provenance.h"
#include "job/rounded_build.h"
#include "job/steps/steps.h"
#include "store/shared_state.h"

namespace bitsmith {

namespace {

struct Rivals {
  std::optional<Rounding> nearest, baseline;
};

// Cards bring rivals to score, so all ranks must count the same ones.
bool takes_card_on_first_rank(const Job& job, const std::string& model) {
  return job.options.update_card && from_first_rank(job.team(), takes_card(job.options, model)) == true;
}

// For each card. Until the outputs are there, their budgets stand for their sizes.
std::vector<Rivals> rivals_of_cards(const Job& job) {
  std::vector<Rivals> rivals;
  for (const Output& output : job.outputs) {
    const int64_t budget = output.budget_bytes - output.limits.other_bytes;
    rivals.push_back({nearest_rounding(job.files(), budget),
                      rounding_of_at_least(job.files(), output.plan ? output.blueprint.bytes() : budget)});
  }
  for (const std::string& model : *job.options.models) {
    if (!takes_card_on_first_rank(job, model)) continue;
    rivals.push_back(
        {{}, job.files().is_affine() ? std::nullopt : rounding_of_at_least(job.files(), ModelFiles(model).bytes())});
  }
  return rivals;
}

std::set<Rounding> roundings_of(std::span<const Rivals> rivals) {
  std::set<Rounding> roundings;
  for (const auto& [nearest, baseline] : rivals) {
    if (nearest) roundings.insert(*nearest);
    if (baseline) roundings.insert(*baseline);
  }
  return roundings;
}

EvalLoad scoring_load(const Job& job, const std::set<Rounding>& roundings) {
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
  // Each rounding keeps its embedding and head, and one layer of the widest is held.
  int64_t largest_layer = 0;
  for (const Rounding& rounding : roundings) {
    ++load.models;
    std::vector<int64_t> layers(job.files().config().layer_count());
    for (const TensorChoice& choice : rounding.blueprint(job.files()).tensors) {
      if (choice.tensor.streamed) continue;
      (choice.tensor.layer == kOutsideLayers ? load.held_bytes : layers[choice.tensor.layer]) += choice.bytes();
    }
    largest_layer = std::max(largest_layer, std::ranges::max(layers));
  }
  load.held_bytes += largest_layer;
  return load;
}

// Each model's pass, a chunk at a time, and its logits for the tokens that are scored.
Work scoring_work(const ModelFiles& source, const EvalLoad& load, size_t roundings, bool in_floats) {
  const ModelConfig& config = source.config();
  const double chunks = real(ceil_div(load.tokens, SweepOptions().chunk_rows)), weights = parameter_count(source);
  const double pass = (real(load.tokens) * real(config.body_multiply_adds()) +
                       real(load.scored_tokens) * config.vocab * (config.hidden + kLogitCost)) /
                          kProductEfficiency +
                      chunks * kWeightReadCost * weights;
  const double rounded = static_cast<double>(roundings) * weights;
  Work work{.products = kStoreCost * rounded, .rounded = rounded};
  (in_floats ? work.products : work.shorts) += real(load.models + 1) * pass;
  return work;
}

void evaluate_models(Job& job) {
  std::vector<NamedModel> models;
  std::vector<size_t> with_cards;
  for (const Output& output : job.outputs) {
    models.push_back({output.path, output.weights.path(), {}, output.identity});
    with_cards.push_back(models.size());
  }
  const std::vector<Rivals> rivals = rivals_of_cards(job);
  const std::set<Rounding> roundings = roundings_of(rivals);
  job.roundings = roundings.size();
  for (const Rounding& rounding : roundings) {
    models.push_back({rounding.name(),
                      {},
                      std::make_shared<RoundedBuild>(job.files(), rounding, job.backend),
                      rounding.name() + job.source_key});
  }
  for (const NamedModel& model : job.scored->models()) {
    const Json provenance = read_provenance(model.path);
    for (const std::string& file : job.options.text.files()) {
      if (!was_calibrated_on(provenance, file)) continue;
      warn("{} was calibration text of {}, so its figures flatter it; score text that it never saw", file, model.name);
    }
    models.push_back(model);
    if (takes_card_on_first_rank(job, model.name)) with_cards.push_back(models.size());
  }
  const auto place_of = [&](std::optional<Rounding> rounding) -> std::optional<size_t> {
    if (!rounding) return {};
    return 1 + job.outputs.size() + std::distance(roundings.begin(), roundings.find(*rounding));
  };
  for (size_t i = 0; i < rivals.size(); ++i)
    job.cards.push_back({with_cards[i], place_of(rivals[i].nearest), place_of(rivals[i].baseline)});
  int64_t windows = 0;
  for (const TextResult& text : job.held_out.texts) windows += text.windows;
  if (job.calibrates) job.calibrated_share = share_also_in(job.held_out.passages, windows, job.text);
  if (job.calibrated_share >= kNotableOverlap) {
    warn("{:.0f}% of the scored text is also calibration text, which flatters the build; give other --text",
         100 * job.calibrated_share);
  }

  EvalSettings& settings = job.eval_settings;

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
  if (!job.outputs.empty()) job.eval_settings.activations = Activations::kInt16;
  for (const Activations choice : {Activations::kInt8, Activations::kBf16, Activations::kInt16}) {
    if (*job.options.activations == activations_name(choice)) job.eval_settings.activations = choice;
  }
  const std::set<Rounding> roundings = roundings_of(rivals_of_cards(job));
  const EvalLoad load = scoring_load(job, roundings);
  EvalBudget budget = budget_evaluation(job.files(), load, job.bulk_memory_limit, job.threads());
  job.eval_settings.sweep = budget.sweep;
  // The work folder keeps the passes too.
  if (!job.outputs.empty())
    budget.footprint.disk += (load.models + 1) * kFloatBytes * job.files().config().hidden * load.scored_tokens;
  job.phases.push_back(
      {.name = "evaluate",
       .detail = fmt::format("the teacher and {} more on {} tokens", load.models, format_count(load.tokens)),
       .work = scoring_work(job.files(), load, roundings.size(), job.eval_settings.activations == Activations::kFloat),
       .footprint = budget.footprint,
       .activity = "evaluating",
       .run = [&job] { evaluate_models(job); },
       .bulk = true});
}

}  // namespace bitsmith
