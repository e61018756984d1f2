#include "grammar/grammar.h"

#include <xgrammar/compiler.h>
#include <xgrammar/matcher.h>

#include <algorithm>
#include <atomic>
#include <bit>
#include <future>
#include <limits>
#include <list>
#include <mutex>
#include <nlohmann/json.hpp>

#include "base/error.h"
#include "grammar/reply_tag.h"
#include "grammar/time_limit.h"
#include "grammar/utf8_guard.h"

namespace xgrammar {
// Added by cmake/XGrammar.cmake.
extern void (*advance_hook)();
}  // namespace xgrammar

namespace bitsmith {
class Grammar {
 public:
  xgrammar::CompiledGrammar compiled;
  // Without the values that a schema allows but hardly means, if it has any.
  std::optional<xgrammar::CompiledGrammar> meant;
  std::shared_ptr<const Utf8Guard> utf8;
  int vocabulary_size;
  // XGrammar knows special tokens by their text, and would let <|im_start|> stand inside a string.
  std::vector<Token> unwanted_tokens;
};

namespace {

constexpr size_t kCachedGrammars = 16;
// XGrammar keeps a third of this for the masks that grammars share.
constexpr int64_t kMaskCacheBytes = 96'000'000;
// Taken off the logits of tokens that lead only to such values. Only a bias of the caller's outweighs it.
constexpr float kUnmeantPenalty = 40;
constexpr float kImpossible = -std::numeric_limits<float>::infinity();
constexpr float kLargestLogit = std::numeric_limits<float>::max();  // a processor may give +∞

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

using Bitmask = std::vector<uint32_t>;  // a bit for each token

// Adds `change` to the logits of the tokens that are not in the mask.
void lower_others(const Bitmask& words, float change, std::span<float> logits) {
  for (size_t first = 0; first < logits.size(); first += 32) {
    const std::span<float> group = logits.subspan(first, std::min<size_t>(32, logits.size() - first));
    const uint32_t allowed = first / 32 < words.size() ? words[first / 32] : 0;
    if (allowed == 0) {
      for (float& logit : group) logit = std::min(logit, kLargestLogit) + change;
      continue;
    }
    for (uint32_t rest = ~allowed; rest != 0 && std::countr_zero(rest) < std::ssize(group); rest &= rest - 1) {
      float& logit = group[std::countr_zero(rest)];
      logit = std::min(logit, kLargestLogit) + change;
    }
  }
}

void fill_bitmask(xgrammar::GrammarMatcher& matcher, Bitmask& mask) {
  int64_t words = std::ssize(mask), stride = 1;
  DLTensor tensor{mask.data(), {kDLCPU, 0}, 1, xgrammar::GetBitmaskDLType(), &words, &stride, 0};
  matcher.FillNextTokenBitmask(&tensor);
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
      [[maybe_unused]] static const auto hook = xgrammar::advance_hook = TimeLimit::check;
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
  const TimeLimit limit("compile");
  SchemaSet set;
  const std::optional<std::string> tag = reply_tag(rules, format, set);
  if (!tag) return nullptr;
  SchemaSet meant_set{.only_meant_values = true};
  const std::string meant_tag = set.has_unmeant_values ? reply_tag(rules, format, meant_set).value_or("") : "";
  const std::string key = *tag + meant_tag;
  if (std::shared_ptr<const Grammar> known = state_->find(key)) return known;
  const Tokenizer& tokenizer = state_->tokenizer;
  xgrammar::GrammarCompiler& compiler = *state_->compiler;
  try {
    auto grammar = std::make_shared<const Grammar>(
        Grammar{compiler.CompileStructuralTag(*tag),
                meant_tag.empty() ? std::nullopt : std::optional(compiler.CompileStructuralTag(meant_tag)),
                state_->utf8, tokenizer.size(), special_tokens_outside(*tag, tokenizer, format.tool_syntax)});
    state_->keep(key, grammar);
    return grammar;
  } catch (const std::runtime_error& error) {
    fail(ErrorKind::kInput, "the schema cannot be enforced: {:.300}", reason_in(error.what()));
  }
}

struct GrammarMatcher::State {
  State(std::shared_ptr<const Grammar> followed, std::span<const Token> stops)
      : grammar(std::move(followed)),
        stop_tokens(stops.begin(), stops.end()),
        allowed(xgrammar::GetBitmaskSize(grammar->vocabulary_size)) {}
  ~State() { abandoned = true; }
  State(const State&) = delete;
  State& operator=(const State&) = delete;

  bool allows(Token token) const {
    return token >= 0 && token < grammar->vocabulary_size && (allowed[token / 32] >> (token % 32) & 1) != 0;
  }

  void set(Bitmask& mask, Token token, bool yes) const {
    if (token < 0 || token >= grammar->vocabulary_size) return;
    const uint32_t bit = 1U << (token % 32);
    mask[token / 32] = yes ? mask[token / 32] | bit : mask[token / 32] & ~bit;
  }

  void find_mask(xgrammar::GrammarMatcher& from, std::optional<Token> last, Bitmask& mask) const {
    mask.resize(allowed.size());
    fill_bitmask(from, mask);
    if (const int used = grammar->vocabulary_size % 32; used > 0) mask.back() &= (1U << used) - 1;
    for (const Token token : grammar->unwanted_tokens) set(mask, token, false);
    for (const Token token : grammar->utf8->ruled_out_after(last)) set(mask, token, false);
    for (const Token token : stop_tokens) set(mask, token, from.IsCompleted());
  }

  // Takes the last token, if there is one, and finds the masks for the next.
  void advance(std::optional<Token> last) {
    const TimeLimit limit("check one token", &abandoned);
    if (!matcher) {
      matcher.emplace(grammar->compiled);
      if (grammar->meant) meant_matcher.emplace(*grammar->meant);
    }
    if (last && !matcher->AcceptToken(*last))
      fail(ErrorKind::kInput, "the grammar refused token {}, which it had allowed", *last);
    if (last && meant_matcher && !meant_matcher->AcceptToken(*last)) meant_matcher.reset();
    find_mask(*matcher, last, allowed);
    if (meant_matcher) find_mask(*meant_matcher, last, meant);
    if (std::ranges::all_of(allowed, [](uint32_t word) { return word == 0; })) {
      fail(ErrorKind::kInput,
           "the schema allows no token here; no value of it can be written with this model's tokens");
    }
  }

  void start(std::optional<Token> last) {
    // If no thread can be started, the caller does the work.
    work = std::async(std::launch::async | std::launch::deferred, [this, last] { advance(last); });
  }

  const std::shared_future<void>& started() {
    if (!work.valid()) start(std::nullopt);
    return work;
  }

  const std::shared_ptr<const Grammar> grammar;
  const std::vector<Token> stop_tokens;
  // These four are the worker's until `work` is ready.
  std::optional<xgrammar::GrammarMatcher> matcher, meant_matcher;
  Bitmask allowed, meant;
  std::atomic<bool> abandoned = false;
  std::shared_future<void> work;  // last, since destroying it waits for the worker
};

GrammarMatcher::GrammarMatcher(std::shared_ptr<const Grammar> grammar, std::span<const Token> stop_tokens)
    : state_(std::make_unique<State>(std::move(grammar), stop_tokens)) {}
GrammarMatcher::GrammarMatcher(GrammarMatcher&&) noexcept = default;
GrammarMatcher& GrammarMatcher::operator=(GrammarMatcher&&) noexcept = default;
GrammarMatcher::~GrammarMatcher() = default;

bool GrammarMatcher::is_ready(std::chrono::microseconds patience) {
  return state_->started().wait_for(patience) != std::future_status::timeout;
}

void GrammarMatcher::mask(std::span<float> logits) {
  state_->started().get();
  if (state_->meant_matcher) lower_others(state_->meant, -kUnmeantPenalty, logits);
  lower_others(state_->allowed, kImpossible, logits);
}

bool GrammarMatcher::accept(Token token) {
  state_->started().get();
  if (!state_->allows(token)) return false;
  if (std::ranges::count(state_->stop_tokens, token) == 0) state_->start(token);
  return true;
}

}  // namespace bitsmith
