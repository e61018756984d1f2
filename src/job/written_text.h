#pragma once

#include <span>

#include "model/layer_sweep.h"
#include "store/step_folder.h"

namespace bitsmith {

// The prompt rows that a TextModel runs in one step.
inline constexpr int64_t kWriterPromptRows = 512;

// A model that writes text for another, wholly in memory and on the int8 kernels.
struct TextModel {
  fs::path folder = {};
  fs::path reader = {};      // the model whose tokens and template the text is to be in
  int64_t total_tokens = 0;  // prompts included
  int64_t max_reply_tokens = 512;
  int batch = 1;  // replies under way at once; the text does not depend on it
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
