#include "cli/generation_flags.h"

#include "base/error.h"
#include "base/log.h"
#include "base/system.h"
#include "cli/template_flags.h"
#include "engine/sampler.h"

namespace bitsmith {

Argument model_argument(std::string& model) {
  return {.names = "--model",
          .target = &model,
          .help = "A folder or a Hugging Face name",
          .required = true,
          .value_name = "MODEL"};
}

Argument activations_argument(std::string& activations) {
  return {.names = "--activations",
          .target = &activations,
          .help = "int8 is faster; float is exact",
          .choices = {"float", "int8"}};
}

Activations parse_activations(std::string_view activations) {
  return activations == "int8" ? Activations::kInt8 : Activations::kFloat;
}

void check_flag_range(std::string_view flag, int64_t value, int64_t low, int64_t high) {
  if (value >= low && value <= high) return;
  fail(ErrorKind::kUsage, "{} is {}; give {} {}", flag, value, low,
       high == INT64_MAX ? "or more" : fmt::format("to {}", high));
}

std::vector<Argument> RunFlags::around(std::vector<Argument> own) {
  Sampling& sampling = answer.sampling;
  own.insert(own.begin(), model_argument(model));
  own.insert(own.end(),
             {chat_template_argument(chat_template),
              allow_markers_argument(allow_markers),
              activations_argument(activations),
              {"-m,--max-tokens", &answer.max_tokens, "The longest answer; -1 is the room left in the context"},
              {"--max-thinking-tokens", &answer.max_thinking_tokens, "Close the think block after this many tokens"},
              {"--temp", &sampling.temperature, "Temperature; 0 takes the likeliest token"},
              {"--top-p", &sampling.top_p, "Keep the likeliest tokens that together have this probability"},
              {"--top-k", &sampling.top_k, "Keep this many tokens; 0 keeps all"},
              {"--min-p", &sampling.min_p, "Keep tokens with at least this share of the best one's probability"},
              {"--min-tokens-to-keep", &sampling.min_tokens_to_keep, "Tokens that --min-p cannot remove"},
              {"--repetition-penalty", &sampling.repetition_penalty, "Divides the logits of the last 20 tokens"},
              {"--presence-penalty", &sampling.presence_penalty, "Taken from the logit of each token in the answer"},
              {"--frequency-penalty", &sampling.frequency_penalty, "The same, once for each time it appears"},
              {"--seed", &sampling.seed, "Makes sampling repeatable"},
              {.names = "--draft",
               .target = &engine.draft,
               .help = "Guess tokens ahead, from the context or by the MTP head; the answer stays the same",
               .choices = {"none", "lookup", "mtp"}},
              {"--num-draft-tokens", &engine.num_draft_tokens,
               "The most guesses in a step; 11 for lookup and 3 for mtp by default"},
              {.names = "--draft-model",
               .target = &engine.draft_model,
               .help = "The MTP head; by default MODEL-mtp",
               .value_name = "MODEL"},
              {"--kv-bits", &engine.kv_bits, "8 halves the memory of keys and values"},
              {.names = "--kv-group-size", .target = &engine.kv_group_size, .hidden = true},
              {.names = "--quantized-kv-start", .target = &engine.quantized_kv_start, .hidden = true}});
  return own;
}

void RunFlags::check() const {
  refused.check();
  answer.check();
  engine.check();
}

void AnswerFlags::check() const {
  check_flag_range("--max-tokens", max_tokens, -1);
  check_flag_range("--max-thinking-tokens", max_thinking_tokens.value_or(0), 0);
  try {
    check_sampling(sampling, 0);
  } catch (const Error& error) {
    // The message starts with the setting's name.
    const std::string_view message = error.what();
    std::string name(message.substr(0, message.find(' ')));
    for (char& c : name) c = c == '_' ? '-' : c;
    fail(ErrorKind::kUsage, "--{}{}", name == "temperature" ? "temp" : name, message.substr(name.size()));
  }
}

void RefusedFlags::add_to(std::vector<Argument>& arguments, std::initializer_list<const char*> with_value,
                          std::initializer_list<const char*> switches) {
  for (const char* name : with_value) {
    arguments.push_back({.names = name, .target = &flags_.emplace_back(Flag{name}).values, .hidden = true});
  }
  for (const char* name : switches) {
    arguments.push_back({.names = name, .target = &flags_.emplace_back(Flag{name}).given, .hidden = true});
  }
}

void RefusedFlags::check() const {
  for (const Flag& flag : flags_) {
    if (flag.given || !flag.values.empty()) {
      fail(ErrorKind::kUsage, "{} is an mlx-lm flag that bitsmith does not support; leave it out", flag.name);
    }
  }
}

void print_generated_text(std::string_view text) {
  static const bool on_terminal = is_terminal(1);
  if (!on_terminal) return print_result(text);
  std::string shown;
  while (!text.empty()) {
    const size_t end = std::min(text.find_first_of("\n\t\r"), text.size());
    shown += printable(text.substr(0, end));
    if (end < text.size() && text[end] != '\r') shown += text[end];
    text.remove_prefix(std::min(end + 1, text.size()));
  }
  print_result(shown);
}

}  // namespace bitsmith
