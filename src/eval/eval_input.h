#pragma once

#include "corpus/text_reader.h"
#include "eval/evaluation.h"

namespace bitsmith {

// What is scored: the windows of every text, and then the choices of every task.
struct EvalInput {
  Passages passages;
  std::vector<TextResult> texts;  // still without scores
  std::vector<std::vector<TaskItem>> tasks;

  bool empty() const { return passages.size() == 0; }
  // It is an error if the tokens fill no window.
  void add_text(const std::string& name, const Sequence& tokens, int64_t context, std::optional<Token> begin);
  // The same for the replies that a model wrote, end to end.
  void add_replies(const std::string& name, std::span<const Sequence> replies, int64_t context,
                   std::optional<Token> begin);
};

// Reads the settings' text and task files, each once. Empty if there are none.
EvalInput read_eval_files(TextReader& reader, const EvalSettings& settings);
// How many tokens a model writes if there are no files: whole windows.
int64_t own_eval_tokens(const EvalSettings& settings);

}  // namespace bitsmith
