#include "eval/eval_input.h"

#include <algorithm>

#include "base/error.h"
#include "base/sha256.h"
#include "corpus/shipped_text.h"

namespace bitsmith {

void EvalInput::add_text(const std::string& name, const Sequence& tokens, int64_t context, std::optional<Token> begin) {
  const std::vector<Sequence> windows = cut_windows(tokens, context, begin);
  if (windows.empty()) {
    fail(ErrorKind::kInput, "{} has {} tokens, fewer than one window of {}; give more text or a smaller --context",
         name, tokens.size(), context);
  }
  add_windows(name, windows, context);
}

void EvalInput::add_shipped_text(TextReader& reader, int64_t context, int64_t max_tokens) {
  const std::vector<KindOfText> kinds = shipped_evaluation_windows(reader, context, max_tokens);
  if (kinds.empty())
    fail(ErrorKind::kUsage, "--context {} is longer than the built-in text; give a longer one with --text", context);
  for (const KindOfText& kind : kinds) {
    add_windows(kind.name, kind.windows, context);
    texts.back().shipped = true;
  }
}

void EvalInput::add_windows(const std::string& name, std::span<const Sequence> windows, int64_t context) {
  Sha256 hash;
  for (const Sequence& window : windows) {
    passages.add(window, context / 2);
    hash.add(window.data(), window.size() * sizeof(Token));
  }
  texts.push_back({name, std::ssize(windows), std::ssize(windows) * (context - 1 - context / 2), hash.finish()});
}

void EvalInput::add_task(const std::string& file, const Tokenizer& tokenizer, int64_t max_items) {
  tasks.emplace_back(file, spread_sample(read_task_file(file), max_items));
  add_task_passages(tasks.back().second, tokenizer, file, passages);
}

}  // namespace bitsmith
