#include "text/detokenizer.h"

#include <utility>

#include "base/utf8.h"
#include "text/tokenizer/state.h"

namespace bitsmith {

Detokenizer::Detokenizer(Tokenizer tokenizer, SkipSpecial skip)
    : tokenizer_(std::move(tokenizer)), skip_(skip), spaces_to_strip_(tokenizer_.state_->parts.decoder.strip_spaces) {}

std::string Detokenizer::add(Token token) {
  if (!tokenizer_.has_text(token) || (skip_ == SkipSpecial::kYes && tokenizer_.is_special(token))) return {};
  std::string_view bytes = tokenizer_.token_bytes(token);
  for (; spaces_to_strip_ > 0 && bytes.starts_with(' '); --spaces_to_strip_) bytes.remove_prefix(1);
  if (!bytes.empty()) spaces_to_strip_ = 0;
  pending_ += bytes;
  if (std::exchange(first_, false) && tokenizer_.state_->parts.decoder.first_token_loses_spaces) {
    std::erase(pending_, ' ');
  }

  const size_t whole = pending_.size() - incomplete_utf8_suffix(pending_);
  std::string text = repair_utf8(std::string_view(pending_).substr(0, whole));
  pending_.erase(0, whole);
  return text;
}

std::string Detokenizer::finish() { return repair_utf8(std::exchange(pending_, {})); }

}  // namespace bitsmith
