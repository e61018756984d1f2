#include <cmath>

#include "base/error.h"
#include "base/log.h"
#include "base/units.h"
#include "corpus/calibration_text.h"
#include "job/steps/steps.h"
#include "plan/likely_vocabulary.h"
#include "plan/probe_budget.h"
#include "plan/probe_groups.h"
#include "plan/sensitivity.h"

namespace bitsmith {

namespace {

Work measuring_work(const ModelFiles& source, const ProbeLoad& load, int64_t fitted) {
  // The plain search for a weight, in the multiply-adds that take as long.
  constexpr double kPlainSearchCost = 600;
  const ModelConfig& config = source.config();
  const double pass = real(config.body_multiply_adds());
  const double logits = real(config.vocab + (load.probes + 2) * likely_vocabulary_size(config.vocab));
  // A probe passes a little over half of the layers. The teacher and the tensors alone make about five passes more.
  const double passes = 0.6 * load.probes + 5;
  // Calibration's gain is measured on a quarter of the layers, or on five. There it adds a pass, and three factors.
  const double sampled = fitted > 0 ? std::clamp(5.0 / config.layer_count(), 0.25, 1.0) : 0;
  double factors = 0;
  for (const TensorInfo& tensor : source.tensors()) factors += tensor.writes ? std::pow(real(tensor.cols), 3) : 0;
  return {.mixed = parameter_count(source) * (kPlainSearchCost + passes * kWeightReadCost) +
                   real(load.scored_tokens) * (passes * pass + logits * (config.hidden + kLogitCost)) +
                   sampled * factors,
          .bytes = (1 + sampled) * real(fitted) * pass / kProductEfficiency};
}

std::optional<int> max_probes(const Job& job) {
  return job.options.probes ? std::optional(static_cast<int>(*job.options.probes)) : job.effort.max_probes;
}

void measure_and_plan(Job& job) {
  const ModelFiles& source = job.files();
  std::vector<TensorChoice> trials = probe_trials(source, job.plan_settings(job.outputs.front()));
  const Json key = job.key(changes::kMeasurements, {text_fingerprint(job.text), method_name(job.recipe.method),
                                                    dtype_name(trials.front().type)});
  const int remembered = job.remembered;
  const Measurements measurements =
      parse_measurements(job.remember("measurements", key, true, [&](const StepFolder& saved) {
        move_off_their_grids(trials, source, job.backend);
        const ProbeText text = split_probe_text(job.text, job.probe_tokens(), job.calibrates,
                                                fitted_tokens(source.config(), token_count(job.text)));
        note("Measuring {} tensors on {} tokens", trials.size(), format_count(token_count(text.scored)));
        return measurements_json(
            measure_sensitivity(source, trials, text, {max_probes(job), job.bulk_memory_limit, saved}, job.backend));
      }));
  for (Output& output : job.outputs) {
    Plan& plan = output.plan.emplace(solve_plan(source, job.plan_settings(output), measurements));
    plan.measurements_cached = job.remembered > remembered;
    output.blueprint = make_blueprint(plan.recipe, source, job.type);
    if (plan.bytes < plan.budget - plan.budget / 50 && job.options.max_decode_size) {
      warn("the plan takes {} of the {} allowed, because within --max-decode-size more would not lower the KL",
           format_size(plan.bytes), format_size(plan.budget));
    }
  }
}

}  // namespace

void measure(Job& job) {
  if (!job.plans()) return;
  // With calibration, half of the tokens are scored, and a prediction takes a token and the one after it.
  if (job.tokens < 4) {
    fail(ErrorKind::kUsage, "{} tokens are too few to measure on; give more with --calibration or --calibration-tokens",
         job.tokens);
  }
  const std::vector<TensorChoice> trials = probe_trials(job.files(), job.plan_settings(job.outputs.front()));
  const ProbeLoad load{std::ranges::max(assign_probes(trials, max_probes(job))) + 1,
                       std::min(job.probe_tokens(), job.calibrates ? job.tokens / 2 : job.tokens),
                       fitted_tokens(job.files().config(), job.tokens), job.bulk_memory_limit, job.threads()};
  job.phases.push_back({.name = "measure",
                        .detail = fmt::format("{} probes of {} tokens", load.probes, format_count(load.scored_tokens)),
                        .work = measuring_work(job.files(), load, job.calibrates ? load.fitted_tokens : 0),
                        .footprint = budget_probes(job.files(), trials, load).footprint,
                        .kept_disk = job.folder_bytes(0),
                        .activity = "planning",
                        .run = [&job] { measure_and_plan(job); },
                        .bulk = true});
}

}  // namespace bitsmith
