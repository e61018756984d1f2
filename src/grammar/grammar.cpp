#include "grammar/grammar.h"

#include <xgrammar/compiler.h>
#include <xgrammar/matcher.h>

#include <algorithm>
#include <bit>
#include <limits>
#include <list>
#include <mutex>
#include <nlohmann/json.hpp>

#include "base/error.h"
#include "base/system.h"
#include "grammar/reply_tag.h"
#include "grammar/tags.h"
#include "grammar/utf8_guard.h"

namespace bitsmith {

class Grammar {
 public:
  xgrammar::CompiledGrammar compiled;
  std::shared_ptr<const Utf8Guard> utf8;
  int vocabulary_size;
  // XGrammar knows special tokens by their text, and would let <|im_start|> stand inside a string.
  std::vector<Token> unwanted_tokens;
};

namespace {

constexpr size_t kCachedGrammars = 16;
// XGrammar keeps a third of this for the masks that grammars share.
constexpr int64_t kMaskCacheBytes = 96'000'000;
// A mask is worked out when an answer first needs it, while other requests wait.
constexpr double kMaxMaskSeconds = 5;
constexpr float kImpossible = -std::numeric_limits<float>::infinity();

xgrammar::TokenizerInfo describe_vocabulary(const Tokenizer& tokenizer) {
  std::vector<std::string> texts;
  texts.reserve(tokenizer.size());
  for (Token token = 0; token < tokenizer.size(); ++token) texts.emplace_back(tokenizer.token_bytes(token));
  return {texts, xgrammar::VocabType::RAW, std::nullopt, std::vector<int32_t>()};
}

std::vector<Token> special_tokens_outside(const std::string& tag, const Tokenizer& tokenizer,
                                          const ToolSyntax& syntax) {
  std::vector<Token> tokens;
  for (Token token = 0; token < tokenizer.size(); ++token) {
    if (!tokenizer.is_special(token)) continue;
    const std::string_view text = tokenizer.token_bytes(token);
    if (text != syntax.quote && tag.find(text) == std::string::npos) tokens.push_back(token);
  }
  return tokens;
}

// Its messages start with a time and a source file, and may quote a whole schema.
std::string_view reason_in(std::string_view message) {
  if (const size_t place = message.find(": "); message.starts_with('[') && place != std::string_view::npos) {
    message.remove_prefix(place + 2);
  }
  return message.substr(0, message.find('\n'));
}

xgrammar::CompiledGrammar compile_tag(xgrammar::GrammarCompiler& compiler, const std::string& tag) {
  if (tag.find("minLength") == std::string::npos) return compiler.CompileStructuralTag(tag);
  const auto read = xgrammar::Grammar::FromStructuralTag(tag);
  if (const auto* errors = std::get_if<xgrammar::StructuralTagError>(&read)) {
    std::visit([](const auto& error) { throw error; }, *errors);
  }
  return compiler.CompileGrammar(tags::mend_counted_strings(std::get<xgrammar::Grammar>(read).ToString()));
}

void apply_bitmask(std::span<const uint32_t> words, std::span<float> logits) {
  for (size_t first = 0; first < logits.size(); first += 32) {
    const std::span<float> group = logits.subspan(first, std::min<size_t>(32, logits.size() - first));
    const uint32_t allowed = first / 32 < words.size() ? words[first / 32] : 0;
    if (allowed == 0) {
      std::ranges::fill(group, kImpossible);
      continue;
    }
    for (uint32_t rest = ~allowed; rest != 0 && std::countr_zero(rest) < std::ssize(group); rest &= rest - 1) {
      group[std::countr_zero(rest)] = kImpossible;
    }
  }
}

}  // namespace

const Json& any_json_object() {
  static const Json schema = {{"type", "object"}};
  return schema;
}

struct GrammarCompiler::State {
  explicit State(Tokenizer words) : tokenizer(std::move(words)) {}

  std::shared_ptr<const Grammar> find(const std::string& tag) {
    const std::lock_guard lock(mutex);
    if (!compiler) {
      utf8 = std::make_shared<const Utf8Guard>(tokenizer);
      // One thread, and masks on demand: most states of a large grammar are never reached.
      compiler.emplace(describe_vocabulary(tokenizer), 1, true, kMaskCacheBytes, true);
    }
    const auto found = std::ranges::find(recent, tag, &Entry::first);
    if (found == recent.end()) return nullptr;
    recent.splice(recent.begin(), recent, found);
    return found->second;
  }

  void keep(const std::string& tag, const std::shared_ptr<const Grammar>& grammar) {
    const std::lock_guard lock(mutex);
    recent.emplace_front(tag, grammar);
    if (recent.size() > kCachedGrammars) recent.pop_back();
  }

  using Entry = std::pair<std::string, std::shared_ptr<const Grammar>>;
  const Tokenizer tokenizer;
  std::mutex mutex;
  std::optional<xgrammar::GrammarCompiler> compiler;
  std::shared_ptr<const Utf8Guard> utf8;
  std::list<Entry> recent;
};

GrammarCompiler::GrammarCompiler(Tokenizer tokenizer) : state_(std::make_shared<State>(std::move(tokenizer))) {}

std::shared_ptr<const Grammar> GrammarCompiler::compile(const OutputRules& rules, const ReplyFormat& format) const {
  const std::optional<std::string> tag = reply_tag(rules, format);
  if (!tag) return nullptr;
  if (std::shared_ptr<const Grammar> known = state_->find(*tag)) return known;
  const Tokenizer& tokenizer = state_->tokenizer;
  try {
    auto grammar =
        std::make_shared<const Grammar>(Grammar{compile_tag(*state_->compiler, *tag), state_->utf8, tokenizer.size(),
                                                special_tokens_outside(*tag, tokenizer, format.tool_syntax)});
    state_->keep(*tag, grammar);
    return grammar;
  } catch (const std::runtime_error& error) {
    fail(ErrorKind::kInput, "the schema cannot be enforced: {:.300}", reason_in(error.what()));
  }
}

struct GrammarMatcher::State {
  xgrammar::GrammarMatcher matcher;
  std::shared_ptr<const Utf8Guard> utf8;
  std::vector<Token> unwanted_tokens, stop_tokens;
  int vocabulary_size;
  std::vector<uint32_t> allowed;  // a bit for each token
  std::optional<Token> last;

  void allow(Token token, bool yes) {
    if (token < 0 || token >= vocabulary_size) return;
    const uint32_t bit = 1U << (token % 32);
    allowed[token / 32] = yes ? allowed[token / 32] | bit : allowed[token / 32] & ~bit;
  }
};

GrammarMatcher::GrammarMatcher(const Grammar& grammar, std::span<const Token> stop_tokens)
    : state_(std::make_unique<State>(State{xgrammar::GrammarMatcher(grammar.compiled),
                                           grammar.utf8,
                                           grammar.unwanted_tokens,
                                           {stop_tokens.begin(), stop_tokens.end()},
                                           grammar.vocabulary_size,
                                           std::vector<uint32_t>(xgrammar::GetBitmaskSize(grammar.vocabulary_size))})) {
}
GrammarMatcher::GrammarMatcher(GrammarMatcher&&) noexcept = default;
GrammarMatcher& GrammarMatcher::operator=(GrammarMatcher&&) noexcept = default;
GrammarMatcher::~GrammarMatcher() = default;

void GrammarMatcher::mask(std::span<float> logits) {
  State& state = *state_;
  int64_t words = std::ssize(state.allowed), stride = 1;
  DLTensor bitmask{state.allowed.data(), {kDLCPU, 0}, 1, xgrammar::GetBitmaskDLType(), &words, &stride, 0};
  const double start = thread_cpu_seconds();
  state.matcher.FillNextTokenBitmask(&bitmask);
  if (thread_cpu_seconds() - start > kMaxMaskSeconds) {
    fail(ErrorKind::kInput, "the schema takes over {} seconds to check one token; simplify it", kMaxMaskSeconds);
  }
  if (const int used = state.vocabulary_size % 32; used > 0) state.allowed.back() &= (1U << used) - 1;
  for (const Token token : state.unwanted_tokens) state.allow(token, false);
  for (const Token token : state.utf8->ruled_out_after(state.last)) state.allow(token, false);
  for (const Token token : state.stop_tokens) state.allow(token, is_whole());
  if (std::ranges::all_of(state.allowed, [](uint32_t word) { return word == 0; })) {
    fail(ErrorKind::kInput, "the schema allows no token here; no value of it can be written with this model's tokens");
  }
  apply_bitmask(state.allowed, logits);
}

bool GrammarMatcher::accept(Token token) {
  if (std::ranges::count(state_->stop_tokens, token) > 0) return is_whole();
  if (!state_->matcher.AcceptToken(token)) return false;
  state_->last = token;
  return true;
}

bool GrammarMatcher::is_whole() const { return state_->matcher.IsCompleted(); }

}  // namespace bitsmith
