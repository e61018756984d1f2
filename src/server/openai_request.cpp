#include "server/openai_request.h"

#include <fmt/format.h>

#include <charconv>
#include <nlohmann/json.hpp>

#include "server/api_error.h"
#include "server/fields.h"

namespace bitsmith {

namespace {

// Many clients insist on some model name, so any name means the loaded model. A path never does: nothing is loaded.
void check_model_name(Fields& fields, const ServedModel& model) {
  const std::string name = fields.text("model").value_or("");
  const bool is_path = name.find_first_of("/.~") == 0 || name.find("..") != std::string::npos;
  if (is_path && name != model.name) {
    throw ApiError(404,
                   fmt::format("this server has only the model '{}', and a request cannot load another", model.name),
                   "model", "model_not_found");
  }
}

void read_logit_bias(Fields& fields, Sampling& sampling) {
  const Json* biases = fields.object("logit_bias");
  if (biases == nullptr) return;
  for (auto bias = biases->begin(); bias != biases->end(); ++bias) {
    const std::string& key = bias.key();
    Token token = 0;
    const auto [end, error] = std::from_chars(key.data(), key.data() + key.size(), token);
    if (error != std::errc() || end != key.data() + key.size() || !bias->is_number() ||
        std::abs(bias->get<double>()) > 100) {
      fields.refuse("logit_bias", "must map token ids to numbers from -100 to 100");
    }
    sampling.logit_bias.emplace_back(token, bias->get<float>());
  }
}

Sampling read_sampling(Fields& fields, Sampling sampling) {
  const auto number = [&](std::string_view name, double& target, double low, double high) {
    target = fields.number(name, low, high).value_or(target);
  };
  const auto count = [&](std::string_view name, int& target, int low) {
    target = std::max(0, static_cast<int>(fields.integer(name, low, INT32_MAX).value_or(target)));
  };
  number("temperature", sampling.temperature, 0, 100);
  number("top_p", sampling.top_p, 0, 1);
  number("min_p", sampling.min_p, 0, 1);
  count("top_k", sampling.top_k, -1);
  if (fields.number("top_p", 0, 1) == 0.0) sampling.top_k = 1;  // to OpenAI the smallest set; to the sampler, all
  number("repetition_penalty", sampling.repetition_penalty, 0, 100);
  number("presence_penalty", sampling.presence_penalty, -2, 2);
  number("frequency_penalty", sampling.frequency_penalty, -2, 2);
  count("repetition_context_size", sampling.repetition_context, 0);
  count("presence_context_size", sampling.presence_context, 0);
  count("frequency_context_size", sampling.frequency_context, 0);
  if (const auto seed = fields.integer("seed", INT64_MIN, INT64_MAX)) sampling.seed = static_cast<uint64_t>(*seed);
  read_logit_bias(fields, sampling);
  return sampling;
}

std::vector<std::string> read_stop_strings(Fields& fields) {
  std::vector<std::string> stops;
  const Json* value = fields.find("stop");
  if (value == nullptr) return stops;
  for (const Json& stop : *value) {  // a lone string iterates as itself
    if (!stop.is_string() || value->is_object()) fields.refuse("stop", "must be a string or an array of strings");
    if (!stop.get_ref<const std::string&>().empty()) stops.push_back(stop.get<std::string>());
  }
  return stops;
}

// Everything that both endpoints take, apart from the prompt.
ApiCall read_shared_fields(Fields& fields, const ServedModel& model) {
  check_model_name(fields, model);
  ApiCall call;
  call.request.sampling = read_sampling(fields, model.defaults.sampling);
  call.request.stop_strings = read_stop_strings(fields);
  call.request.ignore_end = fields.boolean("ignore_eos").value_or(false);
  call.request.max_tokens = model.defaults.max_tokens;
  for (const char* name : {"max_tokens", "max_completion_tokens"}) {
    if (const auto limit = fields.integer(name, 0, INT64_MAX)) call.request.max_tokens = limit;
  }
  call.style.stream = fields.boolean("stream").value_or(false);
  if (const Json* object = fields.object("stream_options")) {
    Fields options(*object, "stream_options.");
    call.style.include_usage = options.boolean("include_usage").value_or(false);
    options.allow_only("include_obfuscation", "[false]");
    options.refuse_the_rest();
  }
  fields.allow_only("n", "[1]");
  fields.allow_only("response_format", R"([{"type": "text"}])");
  fields.allow_only("xtc_probability", "[0]");
  fields.text("user");
  return call;
}

std::shared_ptr<const Json> read_tools(Fields& fields) {
  fields.allow_only("tool_choice", R"(["auto", "none"])");
  const Json* tools = fields.array("tools");
  if (tools == nullptr || tools->empty()) return nullptr;
  for (size_t i = 0; i < tools->size(); ++i) {
    Fields tool((*tools)[i], fmt::format("tools[{}].", i));
    tool.allow_only("type", R"(["function"])");
    const Json* definition = tool.object("function");
    if (definition == nullptr) tool.refuse("function", "is missing");
    Fields function(*definition, fmt::format("tools[{}].function.", i));
    if (function.text("name").value_or("").empty()) function.refuse("name", "is missing");
    function.object("parameters");
    function.allow_only("strict", "[false]");  // nothing holds the model to the schema
  }
  return fields.text("tool_choice") == "none" ? nullptr : std::make_shared<const Json>(*tools);
}

// Sets enable_thinking if the effort is "none". gpt-oss was trained on three efforts, so its template is told which.
std::optional<int64_t> read_thinking_limit(Fields& fields, const ServedModel& model, Json& variables) {
  std::optional<int64_t> limit = model.defaults.max_thinking_tokens;
  fields.allow_only("reasoning_effort", R"(["high", "none", "minimal", "low", "medium", "xhigh", "max"])");
  if (const auto effort = fields.text("reasoning_effort")) {
    variables["enable_thinking"] = effort != "none";
    if (effort == "none") limit = 0;  // for templates without the switch
    if (effort == "minimal") limit = 128;
    if (effort == "low") limit = 1024;
    if (effort == "medium") limit = 4096;
    if (model.chat_template &&
        detect_reply_format(model.chat_template->source(), "").tool_syntax == ToolSyntax::kHarmony) {
      const bool low = effort == "none" || effort == "minimal" || effort == "low";
      variables["reasoning_effort"] = low ? "low" : effort == "medium" ? "medium" : "high";
    }
  }
  for (const char* name : {"thinking_token_budget", "max_thinking_tokens"}) {
    if (const auto tokens = fields.integer(name, 0, INT64_MAX)) limit = tokens;
  }
  return limit;
}

Json read_messages(Fields& fields) {
  const Json* given = fields.array("messages");
  if (given == nullptr || given->empty()) fields.refuse("messages", "must hold at least one message");
  Json messages = *given;
  // Clients send back the field that they were given; templates read reasoning_content.
  for (Json& message : messages) {
    if (message.contains("reasoning")) message.emplace("reasoning_content", Json(message["reasoning"]));
  }
  return messages;
}

void read_chat(Fields& fields, const ServedModel& model, ApiCall& call) {
  // Labels and hints, which do not change an answer.
  for (const char* name : {"safety_identifier", "prompt_cache_key"}) fields.text(name);
  fields.object("metadata");
  fields.allow_only("store", "[false]");
  fields.allow_only("service_tier", R"(["auto", "default"])");
  fields.allow_only("modalities", R"([["text"]])");
  fields.allow_only("verbosity", R"(["medium"])");
  fields.allow_only("prompt_cache_retention", R"(["in_memory"])");

  const auto top_logprobs = static_cast<int>(fields.integer("top_logprobs", 0, kMaxTopLogprobs).value_or(0));
  if (fields.boolean("logprobs").value_or(false)) {
    call.request.top_logprobs = top_logprobs;
  } else if (top_logprobs > 0) {
    fields.refuse("top_logprobs", "needs 'logprobs' to be true");
  }
  call.style.tools = read_tools(fields);
  call.style.one_tool_call = !fields.boolean("parallel_tool_calls").value_or(true);

  Json variables = model.defaults.template_variables ? *model.defaults.template_variables : Json::object();
  const std::optional<int64_t> thinking_limit = read_thinking_limit(fields, model, variables);
  if (const Json* more = fields.object("chat_template_kwargs")) variables.update(*more);
  const ChatOptions options{call.style.tools.get(), &variables, fields.boolean("add_generation_prompt").value_or(true),
                            fields.boolean("continue_final_message").value_or(false)};
  const Json messages = read_messages(fields);
  fields.refuse_the_rest();

  if (!model.chat_template)
    fields.refuse("messages", "needs a chat template, which this model lacks; use /v1/completions");
  ChatRequest chat = make_chat_request(model.tokenizer, *model.chat_template, messages, options, thinking_limit);
  if (call.style.tools && chat.format.tool_syntax == ToolSyntax::kNone) {
    fields.refuse("tools", "is not supported by this model: its chat template has no known form of tool call");
  }
  call.style.format = chat.format;
  call.request.prompt = std::move(chat.request.prompt);
  call.request.reusable_tokens = chat.request.reusable_tokens;
  call.request.thinking_limit = std::move(chat.request.thinking_limit);
}

void read_completion(Fields& fields, const ServedModel& model, ApiCall& call) {
  fields.allow_only("best_of", "[1]");
  fields.allow_only("echo", "[false]");
  fields.allow_only("suffix", R"([""])");
  // mlx-lm takes the chat endpoint's pair of fields here.
  if (const Json* logprobs = fields.find("logprobs"); logprobs != nullptr && logprobs->is_boolean()) {
    const auto count = static_cast<int>(fields.integer("top_logprobs", 0, kMaxTopLogprobs).value_or(0));
    if (logprobs->get<bool>()) call.request.top_logprobs = count;
  } else if (const auto count = fields.integer("logprobs", 0, kMaxTopLogprobs)) {
    call.request.top_logprobs = static_cast<int>(*count);
  }
  const Json* prompt = fields.find("prompt");
  if (prompt == nullptr) fields.refuse("prompt", "is missing");
  fields.refuse_the_rest();

  if (prompt->is_array() && prompt->size() == 1 && !prompt->front().is_number()) prompt = &prompt->front();
  if (prompt->is_string()) {
    call.request.prompt = model.tokenizer.encode(prompt->get_ref<const std::string&>(), AddSpecial::kYes);
    return;
  }
  for (const Json& id : *prompt) {
    if (!prompt->is_array() || !id.is_number_unsigned() || id.get<uint64_t>() > INT32_MAX) {
      fields.refuse("prompt", "must be one text or one array of token ids; send several prompts as separate requests");
    }
    call.request.prompt.push_back(id.get<Token>());
  }
}

}  // namespace

ApiCall parse_api_call(Endpoint endpoint, std::string_view body, const ServedModel& model) {
  const Json json = parse_json(body, "the request body");
  if (!json.is_object()) throw ApiError(400, "the request body must be a JSON object");
  Fields fields(json);
  ApiCall call = read_shared_fields(fields, model);
  (endpoint == Endpoint::kChat ? read_chat : read_completion)(fields, model, call);
  call.style.endpoint = endpoint;
  call.style.logprobs = call.request.top_logprobs.has_value();
  return call;
}

}  // namespace bitsmith
