#include <nlohmann/json.hpp>

#include "corpus/shipped_text.h"
#include "eval/evaluation_report.h"

namespace bitsmith {

namespace {

constexpr int kEvaluationVersion = 1;

// Fills the teacher's and each model's entry of `result` through put(entry, index).
void put_models(const Evaluation& evaluation, Json& result, FunctionRef<void(Json&, size_t)> put) {
  for (size_t m = 0; m < evaluation.models.size(); ++m) {
    Json& entry = m == 0 ? result["teacher"] : result["models"][m - 1];
    entry["path"] = evaluation.models[m].name;
    put(entry, m);
  }
}

Json comparisons_json(const Evaluation& evaluation, const TextResult& text) {
  Json comparisons = Json::array();
  for (size_t baseline = 1; baseline < text.scores.size(); ++baseline) {
    for (size_t m = baseline + 1; m < text.scores.size(); ++m) {
      const PairedDifference difference = paired_difference(text.scores[baseline], text.scores[m]);
      Json& entry = comparisons.emplace_back();
      entry["baseline"] = evaluation.models[baseline].name;
      entry["model"] = evaluation.models[m].name;
      entry["kl_difference"] = difference.kl.mean;
      entry["stderr"] = difference.kl.standard_error;
      entry["p_value"] = difference.p_value;
      entry["significant"] = difference.significant();
    }
  }
  return comparisons;
}

void put_text(const Evaluation& evaluation, const TextResult& text, Json& result) {
  result["scored_tokens"] = text.scored_tokens;
  result["windows"] = text.windows;
  result["token_sha256"] = text.token_hash;
  put_models(evaluation, result, [&](Json& entry, size_t m) {
    const TextScores& scores = text.scores[m];
    entry["perplexity"] = scores.perplexity.mean;
    entry["perplexity_stderr"] = scores.perplexity.standard_error;
    if (m == 0) return;
    entry["top1_agreement"] = scores.top1_agreement.mean;
    entry["top1_agreement_stderr"] = scores.top1_agreement.standard_error;
    Json& kl = entry["kl"];
    kl["mean"] = scores.kl.mean;
    kl["stderr"] = scores.kl.standard_error;
    kl["median"] = scores.kl_median;
    kl["p99"] = scores.kl_p99;
    kl["max"] = scores.kl_max;
  });
  result["comparisons"] = comparisons_json(evaluation, text);
}

void put_accuracy(const Accuracy& accuracy, bool with_flips, Json& entry) {
  entry["accuracy"] = accuracy.right.mean;
  entry["stderr"] = accuracy.right.standard_error;
  if (!with_flips) return;
  Json& flips = entry["flips"];
  flips["changed"] = accuracy.changed;
  flips["gained"] = accuracy.gained;
  flips["lost"] = accuracy.lost;
  flips["p_value"] = accuracy.p_value;
}

}  // namespace

Json evaluation_json(const Evaluation& evaluation) {
  Json result;
  result["version"] = kEvaluationVersion;
  Json& protocol = result["protocol"];
  protocol["context"] = evaluation.context;
  protocol["first_scored_position"] = evaluation.context / 2;
  protocol["last_scored_position"] = evaluation.context - 2;
  protocol["vocabulary"] = evaluation.vocabulary;
  protocol["activations"] = activations_name(evaluation.activations);
  if (evaluation.has_shipped_text()) protocol["builtin_text_version"] = kEvaluationTextVersion;
  result["scored_tokens"] = 0;
  put_models(evaluation, result, [&](Json& entry, size_t m) {
    entry["format"] = evaluation.models[m].format;
    entry["bytes"] = evaluation.models[m].bytes;
    entry["bits_per_weight"] = evaluation.models[m].bits_per_weight();
    if (m == 0) entry["cached"] = evaluation.teacher_cached;
  });
  if (evaluation.all_text) put_text(evaluation, *evaluation.all_text, result);

  result["files"] = Json::array();
  for (const TextResult& text : evaluation.files) {
    Json& file = result["files"].emplace_back();
    file["path"] = text.name;
    if (text.shipped) file["builtin"] = true;
    put_text(evaluation, text, file);
  }
  result["tasks"] = Json::array();
  for (const TaskResult& task : evaluation.tasks) {
    Json& file = result["tasks"].emplace_back();
    file["path"] = task.name;
    file["items"] = task.items;
    put_models(evaluation, file, [&](Json& entry, size_t m) {
      put_accuracy(task.scores[m].plain, m > 0, entry);
      put_accuracy(task.scores[m].normalized, m > 0, entry["normalized"]);
    });
  }
  return result;
}

}  // namespace bitsmith
