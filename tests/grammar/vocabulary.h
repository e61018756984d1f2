#pragma once

#include <fmt/format.h>

#include <cmath>
#include <optional>
#include <random>
#include <string>
#include <vector>

#include "grammar/grammar.h"

namespace bitsmith::testing {

inline constexpr Token kGrammarStop = 256, kGrammarTurnStart = 257, kGrammarCallMark = 258;

// A token for each byte, and three special ones.
inline const Tokenizer& byte_tokenizer() {
  static const Tokenizer tokenizer = [] {
    std::string vocab, added;
    for (int byte = 0, spare = 256; byte < 256; ++byte) {
      const bool printable = (byte > 32 && byte < 127) || (byte > 160 && byte != 173);
      vocab += fmt::format(R"({}"\u{:04x}":{})", byte > 0 ? "," : "", printable ? byte : spare++, byte);
    }
    for (int id = kGrammarStop; const char* name : {"<|im_end|>", "<|im_start|>", "[TOOL_CALLS]"}) {
      added += fmt::format(R"({}{{"id":{},"content":"{}","special":true}})", added.empty() ? "" : ",", id++, name);
    }
    return Tokenizer::parse(
        fmt::format(R"({{"added_tokens":[{}],"pre_tokenizer":{{"type":"ByteLevel","add_prefix_space":false}},)"
                    R"("decoder":{{"type":"ByteLevel"}},"model":{{"type":"BPE","vocab":{{{}}},"merges":[]}}}})",
                    added, vocab),
        "the test's tokenizer");
  }();
  return tokenizer;
}

inline GrammarMatcher matcher_of(std::shared_ptr<const Grammar> grammar) {
  return {std::move(grammar), std::vector{kGrammarStop}};
}

inline std::vector<Token> allowed_tokens(GrammarMatcher& matcher) {
  std::vector<float> logits(byte_tokenizer().size() + 5);
  matcher.mask(logits);
  std::vector<Token> allowed;
  for (Token token = 0; token < std::ssize(logits); ++token) {
    if (std::isfinite(logits[token])) allowed.push_back(token);
  }
  return allowed;
}

inline bool allows(const std::shared_ptr<const Grammar>& grammar, std::string_view reply) {
  GrammarMatcher matcher = matcher_of(grammar);
  for (const char byte : reply) {
    if (!matcher.accept(static_cast<unsigned char>(byte))) return false;
  }
  return matcher.accept(kGrammarStop);
}

}  // namespace bitsmith::testing
