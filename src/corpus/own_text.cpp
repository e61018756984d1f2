#include "corpus/own_text.h"

#include <algorithm>
#include <nlohmann/json.hpp>
#include <utility>

#include "base/error.h"
#include "base/log.h"
#include "base/progress.h"
#include "base/system.h"
#include "base/units.h"
#include "corpus/writing_budget.h"
#include "engine/engine.h"
#include "store/result_cache.h"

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
};

std::vector<Sequence> keep_first_tokens(std::vector<Sequence> texts, int64_t count) {
  for (Sequence& text : texts) {
    text.resize(std::min<int64_t>(std::ssize(text), count));
    count -= std::ssize(text);
  }
  std::erase_if(texts, [](const Sequence& text) { return text.empty(); });
  return texts;
}

}  // namespace

std::span<const std::string_view> evaluation_prompts() { return kEvaluationPrompts; }

std::vector<Sequence> write_own_text(const fs::path& model_folder, Backend& backend,
                                     std::span<const std::string_view> prompts, const OwnTextOptions& options) {
  BITSMITH_CHECK(!prompts.empty());
  TextReader reader(model_folder);
  Model model(model_folder);
  const WritingBudget budget = budget_writing(model.files, options.max_reply_tokens, options.max_memory);
  model.streamed = budget.streamed;
  if (model.files.bytes() > total_memory_bytes()) {
    warn("{} takes {}, more than this machine's memory, so writing text with it is slow; give text files instead",
         model_folder.string(), format_size(model.files.bytes()));
  }
  const auto stops = reader.tokenizer().stop_tokens();
  Engine engine(model, {&reader.tokenizer(), {stops.begin(), stops.end()}}, backend,
                {.activations = Activations::kFloat, .batch = {.max_running = budget.replies}});

  std::vector<Sequence> texts;
  int64_t left = options.total_tokens;
  Progress progress("Writing text", left);
  // A request is added only while those under way cannot reach the total, so little is written in vain.
  int64_t promised = 0;
  std::vector<OpenReply> running;
  while (left > 0 || !running.empty()) {
    while (promised < left && std::ssize(running) < budget.replies) {
      Request request{.prompt = reader.encode_prompt(prompts[texts.size() % prompts.size()])};
      // Only what would be cut below is left unwritten, so the order in which replies end does not matter.
      request.max_tokens = std::clamp<int64_t>(left - std::ssize(request.prompt), 1, options.max_reply_tokens);
      request.sampling = {.temperature = options.temperature, .seed = options.seed * 1'000'003 + texts.size()};
      left -= std::ssize(request.prompt);
      promised += *request.max_tokens;
      progress.advance(std::ssize(request.prompt));
      texts.push_back(request.prompt);
      const int64_t reply_limit = *request.max_tokens;
      running.push_back({engine.add(std::move(request)), texts.size() - 1, reply_limit});
    }
    for (const Event& event : engine.step()) {
      const auto reply = std::ranges::find(running, event.id, &OpenReply::id);
      if (event.token != kNoToken) {
        texts[reply->text].push_back(event.token);
        --left;
        --promised;
        --reply->tokens_left;
        progress.advance();
      }
      if (!event.finish) continue;
      promised -= reply->tokens_left;
      running.erase(reply);
    }
  }
  return keep_first_tokens(std::move(texts), options.total_tokens);
}

std::vector<Sequence> cached_own_text(const fs::path& model_folder, Backend& backend,
                                      std::span<const std::string_view> prompts, const OwnTextOptions& options,
                                      const fs::path& cache_folder) {
  std::string key = fmt::format("own text {} {} {} {} {} {}", model_identity(model_folder), backend.name(),
                                options.total_tokens, options.max_reply_tokens, options.seed, options.temperature);
  for (const std::string_view prompt : prompts) key += fmt::format(" {}:{}", prompt.size(), prompt);
  const ResultCache cache(cache_folder);
  if (const auto saved = cache.load_bytes(key)) {
    return parse_json(*saved, cache_folder.string()).get<std::vector<Sequence>>();
  }
  std::vector<Sequence> text = write_own_text(model_folder, backend, prompts, options);
  cache.save_bytes(key, dump_json(text));
  return_freed_memory();
  return text;
}

}  // namespace bitsmith
