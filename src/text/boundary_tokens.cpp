#include "text/boundary_tokens.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "base/error.h"
#include "text/chat_template.h"
#include "text/tokenizer.h"
#include "text/tokenizer_config.h"

namespace bitsmith {

namespace {

bool lists_token(std::span<const Token> tokens, Token token) { return std::ranges::count(tokens, token) > 0; }

std::vector<Token> sorted_tokens(std::vector<Token> tokens) {
  std::ranges::sort(tokens);
  tokens.erase(std::unique(tokens.begin(), tokens.end()), tokens.end());
  return tokens;
}

// Learns a template's markers from what it makes of two small chats. One that it refuses shows nothing.
class TemplateProbe {
 public:
  TemplateProbe(const ChatTemplate* chat_template, const Tokenizer& tokenizer) : tokenizer_(tokenizer) {
    if (chat_template == nullptr) return;
    const Json question = {{"role", "user"}, {"content", "Hello"}};
    const Json answer = {
        {"role", "assistant"}, {"content", kAnswer}, {"reasoning_content", kThought}, {"thinking", kThought}};
    try {
      answered_ = chat_template->render(Json::array({question, answer}), {.add_generation_prompt = false});
      continued_ = chat_template->render(Json::array({question, answer, question}));
    } catch (const Error&) {
      return;
    }
  }

  // SmolLM2 calls the marker that opens every turn its bos_token, and no plain text starts with that.
  bool opens_once_with(Token token) const {
    const std::vector<Token> tokens = tokenizer_.encode(continued_);
    return !tokens.empty() && tokens.front() == token && std::ranges::count(tokens, token) == 1;
  }

  bool writes(Token token) const { return lists_token(tokenizer_.encode(answered_ + continued_), token); }

  // The marker that follows an answer. GLM's template writes none until the next turn opens.
  std::optional<Token> end_of_turn(std::span<const Token> known_stops) const {
    // Only mid-chat does a closing tag differ from Phi's end of turn, which at the end is followed by the end token
    // too.
    const std::vector<Token> between = tokens_after_answer(continued_);
    if (between.size() > 1 && lists_token(known_stops, between[1])) return {};
    for (const std::string_view chat : {answered_, continued_}) {
      const std::vector<Token> after = tokens_after_answer(chat);
      if (after.empty()) continue;
      // A marker that also ends the thinking is a part of the answer.
      const size_t answer = chat.find(kAnswer), thought = std::min(chat.find(kThought), answer);
      const bool ends_thinking = lists_token(tokenizer_.encode(chat.substr(thought, answer - thought)), after[0]);
      return tokenizer_.is_added(after[0]) && !ends_thinking ? std::optional(after[0]) : std::nullopt;
    }
    return {};
  }

 private:
  static constexpr std::string_view kAnswer = "ProbeAnswer", kThought = "ProbeThought";

  // Without those of white space.
  std::vector<Token> tokens_after_answer(std::string_view chat) const {
    const size_t answer = chat.find(kAnswer);
    if (answer == std::string_view::npos) return {};
    std::vector<Token> tokens = tokenizer_.encode(chat.substr(answer + kAnswer.size()));
    std::erase_if(tokens, [&](Token token) {
      return !tokenizer_.is_special(token) &&
             tokenizer_.token_bytes(token).find_first_not_of(" \n") == std::string_view::npos;
    });
    return tokens;
  }

  const Tokenizer& tokenizer_;
  std::string answered_, continued_;
};

std::optional<Token> begin_token_of(const Tokenizer& tokenizer, const TemplateProbe& probe) {
  if (!tokenizer.prefix().empty()) return tokenizer.prefix().front();
  const std::optional<Token> named = tokenizer.bos_token();
  return named && probe.opens_once_with(*named) ? named : std::nullopt;
}

}  // namespace

BoundaryTokens decide_boundary_tokens(const std::filesystem::path& folder, const TokenizerConfig& config,
                                      const Tokenizer& tokenizer, const ChatTemplate* chat_template) {
  const TemplateProbe probe(chat_template, tokenizer);
  const std::optional<Token> begin = begin_token_of(tokenizer, probe);
  std::vector<Token> stops = read_end_tokens(folder / "generation_config.json");
  const bool is_listed = !stops.empty();
  for (const std::string& name : config.end_tokens) {
    if (const std::optional<Token> token = tokenizer.find_token(name)) stops.push_back(*token);
  }
  // config.json often keeps a default id, which in this vocabulary is some letter or another marker.
  const std::vector<Token> in_config = read_end_tokens(folder / "config.json");
  for (const Token token : in_config) {
    const bool overruled = is_listed && (!tokenizer.is_special(token) || probe.writes(token) || token == begin);
    if (tokenizer.is_added(token) && !overruled) stops.push_back(token);
  }
  if (const std::optional<Token> token = probe.end_of_turn(stops)) stops.push_back(*token);
  return {begin, sorted_tokens(stops.empty() ? in_config : stops)};
}

BoundaryTokens configured_boundary_tokens(const std::filesystem::path& folder) {
  const std::vector<Token> listed = read_end_tokens(folder / "generation_config.json");
  return {std::nullopt, sorted_tokens(listed.empty() ? read_end_tokens(folder / "config.json") : listed)};
}

}  // namespace bitsmith
