#include "eval/evaluation.h"

#include <algorithm>
#include <deque>
#include <utility>

#include "base/error.h"
#include "base/log.h"
#include "base/sha256.h"
#include "base/units.h"
#include "corpus/own_text.h"
#include "corpus/text_reader.h"
#include "store/result_cache.h"

namespace bitsmith {

namespace {

constexpr int64_t kShortestContext = 4;

// What is scored: the windows of every text, and then the choices of every task.
struct EvalInput {
  Passages passages;
  std::vector<TextResult> texts;  // still without scores
  std::vector<std::vector<TaskItem>> tasks;
};

EvaluatedModel describe_model(const std::string& name, const TensorSource& files) {
  EvaluatedModel model{name, format_name(files), files.bytes()};
  for (const TensorInfo& tensor : files.config().tensors()) model.parameters += tensor.parameters();
  return model;
}

Sequence teacher_text(Backend& backend, const fs::path& teacher, const EvalSettings& settings) {
  const int64_t tokens = settings.max_tokens.value_or(std::max(kDefaultOwnTextTokens, settings.context));
  const OwnTextOptions options{.total_tokens = tokens - tokens % settings.context};
  Sequence text;
  for (const Sequence& part : cached_own_text(teacher, backend, evaluation_prompts(), options, settings.cache_folder)) {
    text.insert(text.end(), part.begin(), part.end());
  }
  return text;
}

EvalInput read_input(Backend& backend, const fs::path& teacher, TextReader& reader, const EvalSettings& settings) {
  EvalInput input;
  const int64_t context = settings.context;
  const auto add_text = [&](const std::string& name, const Sequence& tokens) {
    const std::vector<Sequence> windows = cut_windows(tokens, context, reader.begin_token());
    if (windows.empty()) {
      fail(ErrorKind::kInput, "{} has {} tokens, fewer than one window of {}; give more text or a smaller --context",
           name, tokens.size(), context);
    }
    Sha256 hash;
    for (const Sequence& window : windows) {
      input.passages.add(window, context / 2);
      hash.add(window.data(), window.size() * sizeof(Token));
    }
    input.texts.push_back(
        {name, std::ssize(windows), std::ssize(windows) * (context - 1 - context / 2), hash.finish()});
  };
  for (const std::string& file : settings.text_files) {
    add_text(file, reader.read_start(file, settings.max_tokens.value_or(kMaxEvalTokens)));
  }
  if (settings.text_files.empty() && settings.task_files.empty()) {
    add_text("the teacher's own text", teacher_text(backend, teacher, settings));
  }
  for (const std::string& file : settings.task_files) {
    input.tasks.push_back(spread_sample(read_task_file(file), settings.max_items.value_or(kAllTokens)));
    add_task_passages(input.tasks.back(), reader.tokenizer(), file, input.passages);
  }
  return input;
}

void check_passages_fit(const Passages& passages, const ModelConfig& config, const std::string& name) {
  int64_t longest = 0;
  for (const Sequence& tokens : passages.inputs()) {
    longest = std::max<int64_t>(longest, std::ssize(tokens) + 1);
    check_token_range(tokens, config, name);
  }
  check_token_range(passages.targets(), config, name);
  if (longest > config.max_positions) {
    warn("a window of {} tokens is longer than the {} that {} was made for", longest, config.max_positions, name);
  }
}

RowStore teacher_rows(Backend& backend, const ModelFiles& files, const Passages& passages, const EvalSettings& settings,
                      bool& cached) {
  const ResultCache cache(settings.cache_folder);
  const std::string key =
      fmt::format("teacher rows {} {} {}", model_identity(files.folder()), backend.name(), passages.fingerprint());
  RowStore rows(std::ssize(passages.targets()), files.config().hidden, settings.sweep.max_memory,
                settings.sweep.spill_folder);
  cached = cache.load_rows(key, rows);
  if (cached) {
    note("Using the teacher's saved pass from {}", settings.cache_folder.string());
  } else {
    rows = passages.run(backend, files, settings.sweep, "Running the teacher");
    cache.save_rows(key, rows);
  }
  return rows;
}

using ModelScores = std::vector<std::vector<TokenScore>>;

void fill_text_scores(TextResult& text, const ModelScores& scores, int64_t first_row) {
  const auto part = [&](const std::vector<TokenScore>& all) {
    return std::span(all).subspan(first_row, text.scored_tokens);
  };
  for (const auto& model : scores) {
    text.scores.push_back(score_text(part(scores.front()), part(model), text.scored_tokens / text.windows));
  }
}

void summarize_scores(const EvalInput& input, const ModelScores& scores, const EvalSettings& settings,
                      Evaluation& evaluation) {
  TextResult all;
  Sha256 hash;
  for (TextResult text : input.texts) {
    fill_text_scores(text, scores, all.scored_tokens);
    all.name += (all.name.empty() ? "" : ", ") + text.name;
    all.windows += text.windows;
    all.scored_tokens += text.scored_tokens;
    hash.add(text.token_hash);
    evaluation.files.push_back(std::move(text));
  }
  int64_t passage = all.windows;
  if (all.windows > 0) {
    all.token_hash = input.texts.size() == 1 ? input.texts.front().token_hash : hash.finish();
    fill_text_scores(all, scores, 0);
    evaluation.all_text = std::move(all);
  }
  for (size_t t = 0; t < input.tasks.size(); ++t) {
    int64_t choices = 0;
    for (const TaskItem& item : input.tasks[t]) choices += std::ssize(item.choices);
    TaskResult task{settings.task_files[t], std::ssize(input.tasks[t])};
    const std::vector<double> teacher = passage_likelihoods(input.passages, passage, choices, scores.front());
    for (const auto& model : scores) {
      task.scores.push_back(
          score_task(input.tasks[t], teacher, passage_likelihoods(input.passages, passage, choices, model)));
    }
    evaluation.tasks.push_back(std::move(task));
    passage += choices;
  }
}

}  // namespace

void check_eval_settings(const EvalSettings& settings) {
  if (settings.context < kShortestContext || settings.context > kMaxEvalTokens) {
    fail(ErrorKind::kUsage, "--context is {}; give {} to {}", settings.context, kShortestContext,
         format_count(kMaxEvalTokens));
  }
  if (settings.max_tokens && (*settings.max_tokens < settings.context || *settings.max_tokens > kMaxEvalTokens)) {
    fail(ErrorKind::kUsage, "--max-tokens is {}; give at least one window (--context is {}) and at most {}",
         *settings.max_tokens, settings.context, format_count(kMaxEvalTokens));
  }
  if (settings.max_items && *settings.max_items < 1) {
    fail(ErrorKind::kUsage, "--max-items is {}; give 1 or more", *settings.max_items);
  }
  check_text_files_exist(settings.text_files);
  check_text_files_exist(settings.task_files);
}

Evaluation evaluate(Backend& backend, const NamedModel& teacher, std::span<const NamedModel> models,
                    const EvalSettings& settings) {
  check_eval_settings(settings);
  const ModelFiles original(teacher.path);
  Evaluation evaluation{settings.context, original.config().vocab, settings.activations};
  evaluation.models.push_back(describe_model(teacher.name, original));
  TextReader reader(teacher.path);
  std::vector<std::unique_ptr<TensorSource>> scored;
  for (const NamedModel& model : models) {
    scored.push_back(open_scored_model(model, teacher.name, original, reader.tokenizer()));
    evaluation.models.push_back(describe_model(model.name, *scored.back()));
    evaluation.vocabulary = std::min<int64_t>(evaluation.vocabulary, scored.back()->config().vocab);
    scored.back()->release();
  }
  const EvalInput input = read_input(backend, teacher.path, reader, settings);
  check_passages_fit(input.passages, original.config(), teacher.name);
  for (size_t m = 0; m < models.size(); ++m) {
    const ModelConfig& config = scored[m]->config();
    if (config.vocab < original.config().vocab) check_passages_fit(input.passages, config, models[m].name);
  }

  // All the models' scored rows wait for the heads together, so they share the memory limit.
  EvalSettings shared = settings;
  shared.sweep.max_memory /= std::ssize(models) + 2;
  std::deque<RowStore> rows;
  std::vector<HeadInput> heads;
  for (size_t m = 0; m <= models.size(); ++m) {
    const std::string& name = evaluation.models[m].name;
    const TensorSource& files = m == 0 ? static_cast<const TensorSource&>(original) : *scored[m - 1];
    shared.sweep.activations = m == 0 ? Activations::kFloat : settings.activations;
    rows.push_back(m == 0 ? teacher_rows(backend, original, input.passages, shared, evaluation.teacher_cached)
                          : input.passages.run(backend, files, shared.sweep, "Running " + name));
    const MatrixView head = Weights(files, kOutsideLayers).matrix(kHeadSlot).slice_rows(0, evaluation.vocabulary);
    heads.push_back({name, head, &rows.back(), true, shared.sweep.activations, files.config().logit_cap});
  }
  summarize_scores(input, score_heads(backend, heads, input.passages.targets()), settings, evaluation);
  return evaluation;
}

}  // namespace bitsmith
