#include "eval/eval_input.h"

#include <algorithm>

#include "base/error.h"
#include "base/sha256.h"

namespace bitsmith {

void EvalInput::add_text(const std::string& name, const Sequence& tokens, int64_t context, std::optional<Token> begin) {
  const std::vector<Sequence> windows = cut_windows(tokens, context, begin);
  if (windows.empty()) {
    fail(ErrorKind::kInput, "{} has {} tokens, fewer than one window of {}; give more text or a smaller --context",
         name, tokens.size(), context);
  }
  Sha256 hash;
  for (const Sequence& window : windows) {
    passages.add(window, context / 2);
    hash.add(window.data(), window.size() * sizeof(Token));
  }
  texts.push_back({name, std::ssize(windows), std::ssize(windows) * (context - 1 - context / 2), hash.finish()});
}

void EvalInput::add_replies(const std::string& name, std::span<const Sequence> replies, int64_t context,
                            std::optional<Token> begin) {
  Sequence text;
  for (const Sequence& reply : replies) text.insert(text.end(), reply.begin(), reply.end());
  add_text(name, text, context, begin);
}

EvalInput read_eval_files(TextReader& reader, const EvalSettings& settings) {
  EvalInput input;
  for (const std::string& file : settings.text_files) {
    input.add_text(file, reader.read_start(file, settings.max_tokens.value_or(kMaxEvalTokens)), settings.context,
                   reader.begin_token());
  }
  for (const std::string& file : settings.task_files) {
    input.tasks.push_back(spread_sample(read_task_file(file), settings.max_items.value_or(kAllTokens)));
    add_task_passages(input.tasks.back(), reader.tokenizer(), file, input.passages);
  }
  return input;
}

int64_t own_eval_tokens(const EvalSettings& settings) {
  const int64_t tokens = settings.max_tokens.value_or(std::max(kDefaultOwnTextTokens, settings.context));
  return tokens - tokens % settings.context;
}

}  // namespace bitsmith
