#include "eval/evaluation.h"

#include <algorithm>
#include <deque>
#include <utility>

#include "base/error.h"
#include "base/log.h"
#include "base/sha256.h"
#include "base/system.h"
#include "eval/eval_input.h"
#include "model/peak_activation.h"
#include "store/result_cache.h"
#include "store/shared_state.h"

namespace bitsmith {

namespace {

EvaluatedModel describe_model(const std::string& name, const std::string& format, const TensorSource& files) {
  EvaluatedModel model{name, format, files.bytes()};
  for (const TensorInfo& tensor : files.config().tensors()) model.parameters += tensor.parameters();
  return model;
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

void warn_of_float16_overflow(const TensorSource& model, const std::string& name, const Passages& passages,
                              Backend& backend) {
  const auto* files = dynamic_cast<const ModelFiles*>(&model);
  if (files == nullptr || !files->is_mlx() || files->stored_type(files->tensors().front()) != DType::kF16) return;
  const PeakActivation peak =
      find_peak_activation(model, passages.inputs().first(std::min<int64_t>(passages.size(), 1)), backend);
  if (peak.size <= kFloat16Max) return;
  warn(
      "{} is in float16, which its activations overflow in layer {} ({:.0f}), so in MLX it is far worse than these "
      "figures; make it in bfloat16",
      name, peak.layer, peak.size);
}

struct ModelPass {
  RowStore rows;
  bool cached = false;
};

// Each model's pass is saved, so a run that is killed loses only one. An empty `identity` saves none.
ModelPass run_or_load(Backend& backend, const TensorSource& files, const std::string& identity, const std::string& name,
                      const Passages& passages, const EvalSettings& settings) {
  Team& team = backend.team();
  const std::vector<fs::path> folders =
      identity.empty() || !team.leads() ? std::vector<fs::path>() : settings.cache_folders;
  const std::string key = fmt::format("head rows {} {} {} {}", identity, backend.team_description(),
                                      static_cast<int>(settings.sweep.activations), passages.fingerprint());
  {
    RowStore rows(std::ssize(passages.targets()), files.config().hidden, settings.sweep.max_memory,
                  settings.sweep.spill_folder);
    const auto saved =
        std::ranges::find_if(folders, [&](const fs::path& folder) { return ResultCache(folder).load_rows(key, rows); });
    if (saved != folders.end()) note("Using the saved pass of {} from {}", name, saved->string());
    if (team.gather(int{saved != folders.end()}).front() != 0) {
      broadcast_rows(team, rows);
      return {std::move(rows), true};
    }
  }
  RowStore rows = passages.run(backend, files, settings.sweep, "Running " + name);
  for (const fs::path& folder : folders) ResultCache(folder).save_rows(key, rows);
  return {std::move(rows)};
}

std::string identity_of(const NamedModel& model) {
  if (!model.identity.empty()) return model.identity;
  return fs::is_directory(model.path) ? model_identity(model.path) : "";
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

void summarize_scores(const EvalInput& input, const ModelScores& scores, Evaluation& evaluation) {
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
  for (const auto& [file, items] : input.tasks) {
    int64_t choices = 0;
    for (const TaskItem& item : items) choices += std::ssize(item.choices);
    TaskResult task{file, std::ssize(items)};
    const std::vector<double> teacher = passage_likelihoods(input.passages, passage, choices, scores.front());
    for (const auto& model : scores) {
      task.scores.push_back(score_task(items, teacher, passage_likelihoods(input.passages, passage, choices, model)));
    }
    evaluation.tasks.push_back(std::move(task));
    passage += choices;
  }
}

}  // namespace

void Evaluation::remove_models(size_t first, size_t count) {
  const auto remove = [&](auto& list) { list.erase(list.begin() + first, list.begin() + first + count); };
  remove(models);
  if (all_text) remove(all_text->scores);
  for (TextResult& text : files) remove(text.scores);
  for (TaskResult& task : tasks) remove(task.scores);
}

Evaluation evaluate(Backend& backend, const NamedModel& named_teacher, const ModelFiles& teacher,
                    std::span<const NamedModel> models, const EvalInput& input, const EvalSettings& settings) {
  const std::string& teacher_name = named_teacher.name;
  Evaluation evaluation{settings.context, teacher.config().vocab, settings.activations};
  evaluation.models.push_back(describe_model(teacher_name, format_name(teacher), teacher));
  std::vector<std::shared_ptr<const TensorSource>> scored;

  {
    const TextReader reader(teacher.folder());

    for (const NamedModel& model : models) {
      const TensorSource& files = *scored.emplace_back(
          model.made ? model.made : open_scored_model(model, teacher_name, teacher, reader.tokenizer()));
      evaluation.models.push_back(describe_model(model.name, model.made ? "MLX affine" : format_name(files), files));
      evaluation.vocabulary = std::min<int64_t>(evaluation.vocabulary, files.config().vocab);
      files.release();
    }
  }
  return_freed_memory();

  check_passages_fit(input.passages, teacher.config(), teacher_name);
  for (size_t m = 0; m < models.size(); ++m) {
    const ModelConfig& config = scored[m]->config();
    if (config.vocab < teacher.config().vocab) check_passages_fit(input.passages, config, models[m].name);
    warn_of_float16_overflow(*scored[m], models[m].name, input.passages, backend);
  }

  // All the models' scored rows wait for the heads together, so they share the memory limit.
  EvalSettings shared = settings;
  shared.sweep.max_memory /= std::ssize(models) + 2;
  std::deque<ModelPass> passes;
  std::vector<HeadInput> heads;
  for (size_t m = 0; m <= models.size(); ++m) {
    const std::string& name = evaluation.models[m].name;
    const TensorSource& files = m == 0 ? teacher : *scored[m - 1];
    // Integers of 16 bits are exact enough for the teacher too.
    shared.sweep.activations =
        m > 0 || settings.activations == Activations::kInt16 ? settings.activations : Activations::kFloat;
    const std::string identity = identity_of(m == 0 ? named_teacher : models[m - 1]);
    passes.push_back(run_or_load(backend, files, identity, m == 0 ? "the teacher" : name, input.passages, shared));
    const MatrixView head = Weights(files, kOutsideLayers).matrix(kHeadSlot).slice_rows(0, evaluation.vocabulary);
    const bool mapped = m == 0 || !models[m - 1].made;
    heads.push_back({name, head, &passes.back().rows, mapped, shared.sweep.activations, files.config().logit_cap});
    files.release();
    return_freed_memory();
  }
  evaluation.teacher_cached = passes.front().cached;
  summarize_scores(input, score_heads(backend, heads, input.passages.targets()), evaluation);
  return evaluation;
}

}  // namespace bitsmith
