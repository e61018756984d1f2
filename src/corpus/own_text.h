#pragma once

#include <span>

#include "corpus/writing_budget.h"
#include "model/layer_sweep.h"
#include "store/step_folder.h"

namespace bitsmith {

// A model that writes text, and how much.
struct TextModel {
  fs::path folder;
  fs::path reader = {};  // the model whose tokens and template the text is to be in, if those are others
  Activations activations = Activations::kFloat;
  WritingBudget budget = {};    // the text does not depend on it
  int64_t total_tokens = 8192;  // prompts included
  int64_t max_reply_tokens = 512;
};

// Has the model answer the prompts in turn, round and round, until there are total_tokens. Each sequence is a prompt
// through the chat template, the sampled reply, and its end token if it reached one. Finished replies are saved on the
// way, so a run that is killed loses little.
std::vector<Sequence> write_text(const TextModel& model, std::span<const std::string_view> prompts,
                                 const StepFolder& saved, Backend& backend);

// The two sets share no prompt.
std::span<const std::string_view> calibration_prompts();
std::span<const std::string_view> evaluation_prompts();

}  // namespace bitsmith
