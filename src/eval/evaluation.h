#pragma once

#include <optional>
#include <string>
#include <vector>

#include "eval/scored_model.h"
#include "eval/task_scores.h"
#include "eval/text_scores.h"

namespace bitsmith {

inline constexpr int64_t kDefaultOwnTextTokens = 8192;
inline constexpr int64_t kMaxEvalTokens = 100'000'000;

struct EvalSettings {
  std::vector<std::string> text_files;  // with neither these nor tasks, the teacher writes the text
  std::vector<std::string> task_files;
  int64_t context = 512;
  std::optional<int64_t> max_tokens;              // of each file
  std::optional<int64_t> max_items;               // of each task file
  Activations activations = Activations::kFloat;  // the models'; the teacher's are always float
  fs::path cache_folder;                          // empty: nothing is kept
  SweepOptions sweep;
};

// In these lists of scores the teacher comes first, and then each model.
struct TextResult {
  std::string name;
  int64_t windows = 0, scored_tokens = 0;
  std::string token_hash;
  std::vector<TextScores> scores;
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
};

// Throws what evaluate() would throw for these values and file names, before any model has been fetched.
void check_eval_settings(const EvalSettings& settings);

// Runs the teacher and each model over the same tokens, one layer at a time, and compares their predictions.
Evaluation evaluate(Backend& backend, const NamedModel& teacher, std::span<const NamedModel> models,
                    const EvalSettings& settings);

struct EvalInput;
// The same for a teacher that is open already, and for input that has been read. If that is empty, the teacher writes
// it.
Evaluation evaluate(Backend& backend, const std::string& teacher_name, const ModelFiles& teacher,
                    std::span<const NamedModel> models, EvalInput input, const EvalSettings& settings,
                    int64_t writing_memory = 0);

}  // namespace bitsmith
