#pragma once

#include <algorithm>
#include <optional>
#include <string>
#include <vector>

#include "eval/scored_model.h"
#include "eval/task_scores.h"
#include "eval/text_scores.h"

namespace bitsmith {

struct EvalSettings {
  int64_t context = 512;                          // of the input's windows
  Activations activations = Activations::kFloat;  // the models'; the teacher's are float, unless these are int16
  std::vector<fs::path> cache_folders = {};       // each keeps every model's pass
  SweepOptions sweep = {};
};

// In these lists of scores the teacher comes first, and then each model.
struct TextResult {
  std::string name;
  int64_t windows = 0, scored_tokens = 0;
  std::string token_hash;
  std::vector<TextScores> scores;
  bool shipped = false;  // one kind of the text that comes with bitsmith
};

struct TaskResult {
  std::string name;
  int64_t items = 0;
  std::vector<TaskScores> scores;
};

struct EvaluatedModel {
  std::string name;
  std::string format;  // see format_name
  int64_t bytes = 0, parameters = 0;
  double bits_per_weight() const { return 8 * static_cast<double>(bytes) / static_cast<double>(parameters); }
};

struct Evaluation {
  int64_t context = 0;
  int64_t vocabulary = 0;  // the rows that every head has
  Activations activations = Activations::kFloat;
  bool teacher_cached = false;
  std::vector<EvaluatedModel> models;  // the teacher first
  std::optional<TextResult> all_text;
  std::vector<TextResult> files;
  std::vector<TaskResult> tasks;

  bool has_shipped_text() const { return std::ranges::any_of(files, &TextResult::shipped); }
  void remove_models(size_t first, size_t count);
};

struct EvalInput;

// Runs the teacher and each model over the same tokens, one layer at a time, and compares their predictions.
// `named_teacher` gives the name and the identity of the one that is open as `teacher`.
Evaluation evaluate(Backend& backend, const NamedModel& named_teacher, const ModelFiles& teacher,
                    std::span<const NamedModel> models, const EvalInput& input, const EvalSettings& settings);

}  // namespace bitsmith
