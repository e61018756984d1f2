#pragma once

#include "corpus/text_reader.h"
#include "eval/evaluation.h"

namespace bitsmith {

// What is scored: the windows of every text, and then the choices of every task.
struct EvalInput {
  Passages passages;
  std::vector<TextResult> texts;                                     // still without scores
  std::vector<std::pair<std::string, std::vector<TaskItem>>> tasks;  // by file

  // It is an error if the tokens fill no window.
  void add_text(const std::string& name, const Sequence& tokens, int64_t context, std::optional<Token> begin);
  // Each of its kinds is a text. `max_tokens` is for all together.
  void add_shipped_text(TextReader& reader, int64_t context, int64_t max_tokens);
  // After every text. Takes up to `max_items`, from all over the file.
  void add_task(const std::string& file, const Tokenizer& tokenizer, int64_t max_items);

 private:
  void add_windows(const std::string& name, std::span<const Sequence> windows, int64_t context);
};

}  // namespace bitsmith
