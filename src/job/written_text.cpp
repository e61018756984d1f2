#include "job/written_text.h"

#include <algorithm>
#include <nlohmann/json.hpp>
#include <utility>

#include "base/error.h"
#include "base/log.h"
#include "base/progress.h"
#include "base/system.h"
#include "base/units.h"
#include "corpus/calibration_text.h"
#include "engine/engine.h"
#include "engine/prompt.h"

namespace bitsmith {

namespace {

constexpr std::string_view kEvaluationPrompts[] = {
    "Why do coastal cities have milder winters than inland ones at the same latitude?",
    "Write a Python function that merges overlapping intervals, and explain how it works.",
    "A tank fills in 6 hours through one pipe and empties in 9 through another. Both are open. When is it full?",
    "Write a short story about a lighthouse keeper who starts receiving letters meant for someone else.",
    "Explica las causas principales de la Revolución mexicana.",
    "My landlord has not returned my deposit after two months. Draft a firm but polite letter.",
    "请介绍一下京杭大运河的历史和作用。",
    "What is the difference between a mutex and a semaphore? Give an example in C.",
    "Prove that the square root of 3 is irrational.",
    "How do vaccines produce long-lasting immunity?",
    "Wie funktioniert eine Wärmepumpe, und wann lohnt sie sich?",
    "Write an SQL query that finds each customer's second most recent order, with a sample schema.",
    "Plan a three-day walking trip in Kyoto for someone who dislikes crowds.",
    "Compare how Hume and Kant account for our knowledge of causes.",
    "Расскажите, как устроена Транссибирская магистраль и зачем её строили.",
    "Return a JSON object that describes a library with three books, their authors and their loans.",
    "Two dice are thrown until their sum is 7. What is the expected number of throws, and why?",
    "What happens to bond prices when a central bank raises interest rates?",
    "Rédige une recette de soupe à l'oignon pour quatre personnes.",
    "My JavaScript fetch call returns undefined instead of the data. What are the likely causes?",
    "Summarize the rise and decline of the Mali Empire.",
    "Write a poem of four stanzas about repairing an old bicycle.",
    "भारत में मानसून कैसे बनता है? सरल भाषा में समझाइए।",
    "Write a shell script that finds the ten largest files under a folder.",
    "Four friends sit in a row. Ana is not at an end, and Bo is left of Cy but not beside Di. List the seatings.",
    "Explain how a transistor amplifies a signal.",
    "日本の四季と食文化の関係について説明してください。",
    "I have a job interview tomorrow and I cannot stop worrying. What can I do tonight?",
    "Implement a least-recently-used cache in Rust.",
    "ما هي فوائد الطاقة الشمسية وما التحديات التي تواجهها؟",
    "Find the area between y = x^2 and y = 2x + 3, showing each step.",
    "Give the arguments for and against congestion charges in large cities.",
};

struct OpenReply {
  RequestId id;
  size_t text;
  int64_t tokens_left;
  bool cut;  // it may end sooner than it would in a longer text
};

// The whole replies so far, each with its prompt, by their number.
class ReplyLog {
 public:
  explicit ReplyLog(const StepFolder& folder) : folder_(folder) {
    if (const Json state = folder.load(); !state.is_null()) replies_ = state["replies"];
    if (!replies_.empty()) note("Resuming with {} tokens of text", format_count(token_count(replies_)));
  }

  const Sequence* find(size_t number) const {
    return number < replies_.size() && !replies_[number].empty() ? &replies_[number] : nullptr;
  }

  void add(size_t number, const Sequence& text) {
    replies_.resize(std::max(replies_.size(), number + 1));
    replies_[number] = text;
    unsaved_ = true;
  }

  void save_now_and_then() {
    constexpr double kSecondsBetweenSaves = 5;
    if (!unsaved_ || monotonic_seconds() - saved_at_ < kSecondsBetweenSaves) return;
    folder_.save({{"replies", replies_}});
    saved_at_ = monotonic_seconds();
    unsaved_ = false;
  }

 private:
  const StepFolder& folder_;
  std::vector<Sequence> replies_;
  double saved_at_ = monotonic_seconds();
  bool unsaved_ = false;
};

std::vector<Sequence> keep_first_tokens(std::vector<Sequence> texts, int64_t count) {
  for (Sequence& text : texts) {
    text.resize(std::min<int64_t>(std::ssize(text), count));
    count -= std::ssize(text);
  }
  std::erase_if(texts, [](const Sequence& text) { return text.empty(); });
  return texts;
}

// A model that is ready to answer the prompts.
class ReplyWriter {
 public:
  ReplyWriter(const TextModel& options, std::span<const std::string_view> prompts, Backend& backend)
      : reader_(options.folder), model_(options.folder), prompts_(prompts), options_(options) {
    EngineOptions engine{.activations = Activations::kInt8};
    engine.batch.chunk_alone = engine.batch.chunk_shared = kWriterPromptRows;
    if (model_.files.resident_bytes() > total_memory_bytes()) {
      warn("{} takes {}, more than this machine's memory, so writing text with it is slow; give text files instead",
           options.folder.string(), format_size(model_.files.resident_bytes()));
    }
    engine.batch.max_running = options.batch;

    engine_.emplace(model_, make_vocabulary(reader_.tokenizer()), backend, engine);
  }

  std::vector<Sequence> write(int64_t total_tokens, ReplyLog& log) {
    std::vector<Sequence> texts;
    int64_t left = total_tokens;
    Progress progress("Writing text", left);
    // A request is added only while those under way cannot reach the total, so little is written in vain.
    int64_t promised = 0;
    std::vector<OpenReply> running;
    while (left > 0 || !running.empty()) {
      while (promised < left && std::ssize(running) < options_.batch) {
        const Sequence* saved = log.find(texts.size());
        const int64_t length = std::ssize(texts.emplace_back(saved ? *saved : prompt(texts.size())));
        left -= length;
        if (saved) {
          progress.advance(length);
          continue;
        }
        // Only what would be cut below is left unwritten, so the order in which replies end does not matter.
        const int64_t limit = std::clamp<int64_t>(left, 1, options_.max_reply_tokens);
        const size_t number = texts.size() - 1;
        Request request{.prompt = texts.back(), .max_tokens = limit};
        request.sampling = {.temperature = 1, .seed = number};
        promised += limit;
        running.push_back({engine_->add(std::move(request)), number, limit, limit < options_.max_reply_tokens});
      }
      for (const Event& event : engine_->step()) {
        const auto reply = std::ranges::find(running, event.id, &OpenReply::id);
        if (event.token != kNoToken) {
          texts[reply->text].push_back(event.token);
          --left;
          --promised;
          --reply->tokens_left;
          // A prompt counts once it has been run.
          progress.advance(event.usage.generated_tokens == 1 ? event.usage.prompt_tokens + 1 : 1);
        }
        if (!event.finish) continue;
        if (!reply->cut) log.add(reply->text, texts[reply->text]);
        promised -= reply->tokens_left;
        running.erase(reply);
      }
      log.save_now_and_then();
    }
    return keep_first_tokens(std::move(texts), total_tokens);
  }

  // In another model's tokens a text has another length, so more may have to be written.
  std::vector<Sequence> write_for(TextReader& other, ReplyLog& log) {
    for (int64_t total = options_.total_tokens;;) {
      std::vector<Sequence> texts = write(total, log);
      for (size_t number = 0; number < texts.size(); ++number) texts[number] = translate(texts[number], number, other);
      const int64_t count = token_count(texts);
      if (count >= options_.total_tokens) return keep_first_tokens(std::move(texts), options_.total_tokens);
      total += (options_.total_tokens - count) * total / count + options_.max_reply_tokens;
    }
  }

 private:
  Sequence prompt(size_t number) { return reader_.encode_prompt(prompts_[number % prompts_.size()]); }

  Sequence translate(const Sequence& text, size_t number, TextReader& other) {
    std::span<const Token> reply = std::span(text).subspan(std::min(text.size(), prompt(number).size()));
    const bool ended = !reply.empty() && std::ranges::count(reader_.tokenizer().stop_tokens(), reply.back()) > 0;
    if (ended) reply = reply.first(reply.size() - 1);
    Sequence result = other.encode_prompt(prompts_[number % prompts_.size()]);
    const Sequence words = other.tokenizer().encode(reader_.tokenizer().decode(reply, SkipSpecial::kYes));
    result.insert(result.end(), words.begin(), words.end());
    if (const std::optional<Token> end = other.tokenizer().eos_token(); ended && end) result.push_back(*end);
    return result;
  }

  TextReader reader_;
  Model model_;

  std::span<const std::string_view> prompts_;
  const TextModel& options_;
  std::optional<Engine> engine_;
};

}  // namespace

std::span<const std::string_view> evaluation_prompts() { return kEvaluationPrompts; }

std::vector<Sequence> write_text(const TextModel& model, std::span<const std::string_view> prompts,
                                 const StepFolder& saved, Backend& backend) {
  ReplyWriter replies(model, prompts, backend);
  ReplyLog log(saved);

  TextReader other(model.reader);
  return replies.write_for(other, log);
}

}  // namespace bitsmith
