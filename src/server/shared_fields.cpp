#include "server/shared_fields.h"

#include <algorithm>

#include "base/strings.h"

namespace bitsmith {

namespace {

constexpr size_t kMaxSaltBytes = 1024;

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
    const std::optional<Token> token = parse_integer<Token>(bias.key());
    if (!token || !bias->is_number() || std::abs(bias->get<double>()) > 100) {
      fields.refuse("logit_bias", "must map token ids to numbers from -100 to 100");
    }
    sampling.logit_bias.emplace_back(*token, bias->get<float>());
  }
}

Sampling read_sampling(Fields& fields, Sampling sampling) {
  sampling.repetition_penalty = fields.number("repeat_penalty", 0, 100).value_or(sampling.repetition_penalty);
  read_common_sampling(fields, sampling);
  if (fields.number("top_p", 0, 1) == 0.0) sampling.top_k = 1;  // to OpenAI the smallest set; to the sampler, all
  const auto count = [&](std::string_view name, int& target) {
    target = static_cast<int>(fields.integer(name, 0, INT32_MAX).value_or(target));
  };
  count("repetition_context_size", sampling.repetition_context);
  count("presence_context_size", sampling.presence_context);
  count("frequency_context_size", sampling.frequency_context);
  if (const auto seed = fields.integer("seed", INT64_MIN, INT64_MAX)) sampling.seed = static_cast<uint64_t>(*seed);
  read_logit_bias(fields, sampling);
  return sampling;
}

void read_stops(Fields& fields, Request& request) {
  for (const char* name : {"stop", "stop_sequences"}) {
    const Json* value = fields.find(name);
    if (value == nullptr) continue;
    for (const Json& stop : *value) {  // a lone string iterates as itself
      if (!stop.is_string() || value->is_object()) fields.refuse(name, "must be a string or an array of strings");
      if (!stop.get_ref<const std::string&>().empty()) request.stop_strings.push_back(stop.get<std::string>());
    }
  }
  if (const Json* ids = fields.array("stop_token_ids")) {
    for (const Json& id : *ids) {
      if (!id.is_number_unsigned() || id.get<uint64_t>() > INT32_MAX || ids->size() > 256) {
        fields.refuse("stop_token_ids", "must be at most 256 token ids");
      }
      request.stop_tokens.push_back(id.get<Token>());
    }
  }
  request.ignore_end = fields.boolean("ignore_eos").value_or(false);
}

// Other servers' fields that would change the answer.
void refuse_missing_features(Fields& fields) {
  for (const char* name : {"xtc_probability", "mirostat", "dry_multiplier", "min_tokens"})
    fields.allow_only(name, "[0]");
  fields.allow_only("typical_p", "[1]");
  fields.allow_only("use_beam_search", "[false]");
  fields.allow_only("grammar", R"([""])");
  for (const char* name :
       {"json_schema", "guided_json", "guided_regex", "guided_choice", "guided_grammar", "structured_outputs"}) {
    fields.forbid(name, "give a JSON schema in the API's own field, such as 'response_format'");
  }
  fields.forbid("adapters", "merge the adapter with 'bitsmith quantize --adapter'");
  fields.forbid("chat_template", "start the server with --chat-template");
}

void switch_thinking(Chat& chat, bool on) {
  if (on) {
    chat.variables["enable_thinking"] = true;
  } else {
    chat.effort = Effort::kNone;
  }
}

}  // namespace

void read_common_sampling(Fields& fields, Sampling& sampling) {
  const auto number = [&](std::string_view name, double& target, double low, double high) {
    target = fields.number(name, low, high).value_or(target);
  };
  number("temperature", sampling.temperature, 0, 100);
  number("top_p", sampling.top_p, 0, 1);
  number("min_p", sampling.min_p, 0, 1);
  number("repetition_penalty", sampling.repetition_penalty, 0, 100);
  number("presence_penalty", sampling.presence_penalty, -2, 2);
  number("frequency_penalty", sampling.frequency_penalty, -2, 2);
  sampling.top_k = std::max(0, static_cast<int>(fields.integer("top_k", -1, INT32_MAX).value_or(sampling.top_k)));
}

ApiCall read_settings(Fields& fields, const ServedModel& model) {
  check_model_name(fields, model);
  refuse_missing_features(fields);
  ApiCall call;
  Request& settings = call.settings;
  settings.sampling = read_sampling(fields, model.defaults.sampling);
  read_stops(fields, settings);
  settings.max_tokens = model.defaults.max_tokens;
  for (const char* name : {"max_tokens", "max_completion_tokens", "max_output_tokens"}) {
    if (const auto limit = fields.integer(name, -1, INT64_MAX)) settings.max_tokens = *limit < 0 ? std::nullopt : limit;
  }
  settings.cache_scope = fields.text("cache_salt").value_or("");
  if (settings.cache_scope.size() > kMaxSaltBytes)
    fields.refuse("cache_salt", fmt::format("is over {} bytes", kMaxSaltBytes));
  call.stream = fields.boolean("stream").value_or(false);
  fields.skip({"user", "metadata", "safety_identifier", "prompt_cache_key", "prompt_cache_retention", "service_tier"});
  return call;
}

std::optional<Effort> read_effort(Fields& fields, std::string_view name) {
  return parse_effort(fields.one_of(name, kEffortNames).value_or(""));
}

Chat read_chat_settings(Fields& fields) {
  Chat chat;
  const auto take_effort = [&](Fields& from, std::string_view name) {
    if (const auto effort = read_effort(from, name)) chat.effort = effort;
  };
  const auto take_limit = [&](Fields& from, std::string_view name) {
    if (const auto tokens = from.integer(name, 0, INT64_MAX)) chat.max_thinking_tokens = tokens;
  };
  const auto take_switch = [&](Fields& from, std::string_view name) {
    if (const auto on = from.boolean(name)) switch_thinking(chat, *on);
  };
  Fields reasoning = fields.nested("reasoning"), thinking = fields.nested("thinking");
  Fields output = fields.nested("output_config");
  take_effort(fields, "reasoning_effort");
  take_effort(reasoning, "effort");
  take_effort(output, "effort");
  const Json* think = fields.find("think");
  think != nullptr && think->is_string() ? take_effort(fields, "think") : take_switch(fields, "think");
  take_switch(fields, "enable_thinking");
  take_switch(reasoning, "enabled");
  if (const auto type = thinking.text("type")) switch_thinking(chat, type != "disabled");
  take_limit(reasoning, "max_tokens");
  take_limit(thinking, "budget_tokens");
  take_limit(fields, "thinking_token_budget");
  take_limit(fields, "max_thinking_tokens");

  if (const Json* more = fields.object("chat_template_kwargs")) {
    if (std::ssize(*more) > kMaxTemplateVariables) {
      fields.refuse("chat_template_kwargs", fmt::format("has more than the limit of {} keys", kMaxTemplateVariables));
    }
    chat.variables.update(*more);
  }
  chat.add_generation_prompt = fields.boolean("add_generation_prompt").value_or(true);
  chat.continue_final_message = fields.boolean("continue_final_message").value_or(false);
  chat.parallel_calls = fields.boolean("parallel_tool_calls").value_or(true);
  return chat;
}

std::optional<Json> read_output_format(Fields& format, Fields& holder) {
  const std::string type = format.one_of("type", {"text", "json_object", "json_schema"}).value_or("text");
  if (type == "text") return std::nullopt;
  if (type == "json_object") {
    // llama.cpp takes a schema here.
    const Json* schema = format.object("schema");
    return std::make_optional(schema != nullptr ? *schema : any_json_object());
  }
  const Json* schema = holder.object("schema");
  if (schema == nullptr) holder.refuse("schema", "is missing");
  return std::make_optional(*schema);
}

Json read_function(Fields& definition, std::string_view schema_name) {
  Json function = {{"name", definition.required_text("name")}};
  if (const auto description = definition.text("description")) function["description"] = *description;
  if (const Json* schema = definition.object(schema_name)) function["parameters"] = *schema;
  if (definition.boolean("strict").value_or(false)) function["strict"] = true;
  return {{"type", "function"}, {"function", std::move(function)}};
}

ToolChoice read_tool_mode(Fields& fields, std::string_view name, std::initializer_list<std::string_view> modes) {
  const std::string mode = fields.one_of(name, modes).value_or("auto");
  return mode == "auto" ? ToolChoice::kAuto : mode == "none" ? ToolChoice::kNone : ToolChoice::kRequired;
}

void keep_only_tools(Chat& chat, std::vector<std::string> names) {
  std::ranges::sort(names);
  std::erase_if(chat.tools.get_ref<Json::array_t&>(), [&](const Json& tool) {
    return !std::ranges::binary_search(names, tool.at("function").at("name").get<std::string>());
  });
}

Json& ChatBuilder::assistant_turn() {
  if (messages_.empty() || messages_.back()["role"] != "assistant") {
    messages_.push_back({{"role", "assistant"}, {"content", nullptr}});
  }
  return messages_.back();
}

void ChatBuilder::add_text(std::string_view role, std::string text) {
  if (role != "assistant") return messages_.push_back({{"role", role}, {"content", std::move(text)}});
  Json& content = assistant_turn()["content"];
  if (content.is_null()) {
    content = std::move(text);
  } else {
    content.get_ref<std::string&>() += text;
  }
}

void ChatBuilder::add_thinking(std::string_view text) {
  if (!text.empty()) assistant_turn().emplace("reasoning_content", "").first->get_ref<std::string&>() += text;
}

void ChatBuilder::add_call(std::string id, std::string name, Json arguments) {
  assistant_turn()["tool_calls"].push_back(
      {{"id", std::move(id)},
       {"type", "function"},
       {"function", {{"name", std::move(name)}, {"arguments", std::move(arguments)}}}});
}

void ChatBuilder::add_result(std::string call_id, std::string text) {
  messages_.push_back({{"role", "tool"}, {"tool_call_id", std::move(call_id)}, {"content", std::move(text)}});
}

void append_block(std::string& text, std::string_view block) {
  if (!text.empty() && !block.empty() && !text.ends_with('\n')) text += '\n';
  text += block;
}

std::string read_block_text(Fields& block, ApiCall& call) {
  const std::string type = block.text("type").value_or("text");
  if (type.ends_with("text") || type == "refusal")
    return block.text(type == "refusal" ? "refusal" : "text").value_or("");
  if (type == "tool_reference")
    return fmt::format("[The tool {} can be called.]", dump_json(block.required_text("tool_name")));
  std::string text = type == "document" || type == "search_result" ? block.text("title").value_or("") : "";
  if (type == "search_result") {
    append_block(text, block.text("source").value_or(""));
    append_block(text, read_text_blocks(block, "content", call));
    return text;
  }
  if (type == "document") {
    Fields source = block.nested("source");
    if (const auto kind = source.text("type"); kind == "text" || kind == "content") {
      append_block(text, read_text_blocks(source, kind == "text" ? "data" : "content", call));
      return text;
    }
  }
  call.ignored.push_back(fmt::format("blocks of type '{}'", type.substr(0, 40)));
  append_block(text, unreadable_block(type));
  return text;
}

std::string read_text_blocks(Fields& fields, std::string_view name, ApiCall& call, bool run_on) {
  const Json* value = fields.find(name);
  if (value != nullptr && value->is_string()) return value->get<std::string>();
  std::string text;
  fields.for_each(name, [&](Fields& block) {
    const std::string more = read_block_text(block, call);
    run_on ? void(text += more) : append_block(text, more);
  });
  return text;
}

}  // namespace bitsmith
