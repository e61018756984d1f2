#include "grammar/reply_tag.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "base/error.h"
#include "grammar/call_arguments.h"
#include "grammar/tags.h"
#include "grammar/value_grammar.h"
#include "text/tool_calls.h"

namespace bitsmith {

namespace {

struct OfferedTool {
  std::string name;
  Json arguments;  // their tag
};

bool is_strict(const Json& tool) { return member_or_null(function_of(tool), "strict") == true; }
bool allows_calls(const OutputRules& rules) {
  return rules.tools != nullptr && !rules.tools->empty() && rules.tool_choice != ToolChoice::kNone;
}

std::vector<OfferedTool> offered_tools(const OutputRules& rules, const ToolSyntax& syntax, SchemaSet& set) {
  const bool forced = rules.tool_choice == ToolChoice::kRequired;
  std::vector<OfferedTool> offered;
  for (const Json& tool : *rules.tools) {
    const Json& name = member_or_null(function_of(tool), "name");
    if (!name.is_string() || std::ssize(name.get_ref<const std::string&>()) > kMaxSchemaTextBytes) {
      fail(ErrorKind::kInput, "each of tools needs a name, of up to {} bytes", kMaxSchemaTextBytes);
    }
    if (forced && !rules.tool_name.empty() && name != rules.tool_name) continue;
    // A tool that is not strict is left alone when the model chooses to call it.
    const Json& parameters =
        forced || is_strict(tool) ? member_or_null(function_of(tool), "parameters") : any_json_object();
    const SchemaOptions options{fmt::format("the parameters of the tool {:.100}", dump_json(name)), is_strict(tool)};
    set.bytes -= std::ssize(name.get_ref<const std::string&>());
    offered.push_back({name.get<std::string>(), arguments_tag(parameters, syntax, options, set)});
  }
  if (offered.empty())
    fail(ErrorKind::kInput, "tool_choice names '{:.100}', which is not among the tools", rules.tool_name);
  return offered;
}

// The structural tags of calls to these tools.
class CallGrammar {
 public:
  CallGrammar(const ToolSyntax& syntax, std::vector<OfferedTool> tools, bool several)
      : syntax_(syntax), tools_(std::move(tools)), several_(several) {}

  Json only_calls() const {
    std::vector<Json> options;
    for (const std::string_view opening : openings()) options.push_back(tags::text(opening));
    const Json once = tags::sequence({tags::one_of(std::move(options)), after_opening()});
    if (!several_ || !syntax_.repeats) return once;
    const Json between = syntax_.channels == nullptr
                             ? newline_
                             : tags::text(fmt::format("{}{}", syntax_.channels->ends.front(), kHarmonyTurn));
    return tags::sequence({once, tags::any_number_of(tags::sequence({between, once}))});
  }

  // The text may hold nothing else that ReplyParser would take for a call.
  Json text_or_calls() const {
    if (syntax_.whole_reply) {
      return tags::one_of({only_calls(), tags::sequence({tags::regex(R"([^{< \t\r\n])"), tags::any_text()})});
    }
    std::vector<std::string_view> excluded;
    if (!syntax_.stray_tag.empty()) excluded.push_back(syntax_.stray_tag);
    return tags::text_with(openings(), after_opening(), several_ && syntax_.repeats, excluded);
  }

 private:
  std::vector<std::string_view> openings() const {
    return syntax_.other_open.empty() ? std::vector{syntax_.open} : std::vector{syntax_.open, syntax_.other_open};
  }

  Json after_opening() const { return tags::sequence({body(), tags::text(syntax_.close)}); }

  Json body() const {
    switch (syntax_.body) {
      case CallBody::kXml: return call(fmt::format("\n{}", kFunctionOpen), ">\n", fmt::format("{}\n", kFunctionClose));
      case CallBody::kJson: return tags::sequence({newline_, json_call("arguments"), newline_});
      case CallBody::kBareJson: return json_call("parameters");
      case CallBody::kJsonList: return json_list();
      case CallBody::kArgumentTags: return tags::one_of({call("", "", ""), call("", "\n", "")});
      case CallBody::kGemma: return call(kGemmaCall, "", "");
      case CallBody::kMistral: return tags::one_of({call("", kMistralArguments, ""), json_list()});
      case CallBody::kDeepSeek: return list("", deepseek_call(), newline_, "");
      case CallBody::kPythonList: return list("[", call("", "(", ")"), tags::text(", "), "]");
      case CallBody::kPythonLines: return list("", call("", "(", ")"), tags::text("\n"), "");
      case CallBody::kInvoke: return list("\n", invocation(), tags::text(""), "");
      case CallBody::kAtem: return tags::sequence({invocation(), tags::text(kAtemClose)});
      case CallBody::kHarmony:
        return tags::one_of({call("", " <|constrain|>json<|message|>", ""), call("", " json<|message|>", "")});
      case CallBody::kNone: break;
    }
    fail(ErrorKind::kInput,
         "tool_choice and strict tools need a chat template with a known syntax for calls, and this model has none");
  }

  Json call(std::string_view before_name, std::string_view after_name, std::string_view end,
            bool quoted = false) const {
    std::vector<Json> options;
    options.reserve(tools_.size());
    for (const OfferedTool& tool : tools_) {
      const std::string name = quoted ? dump_json(tool.name) : tool.name;
      options.push_back(tags::sequence({tags::text(name + std::string(after_name)), tool.arguments}));
    }
    return tags::sequence({tags::text(before_name), tags::one_of(std::move(options)), tags::text(end)});
  }

  // In a message, the header has the tool's name too.
  Json invocation() const {
    std::vector<Json> options;
    for (const OfferedTool& tool : tools_) {
      const std::string header =
          syntax_.channels != nullptr ? fmt::format("{}<|message|>{}\n", tool.name, kAtemOpen) : "";
      options.push_back(tags::sequence(
          {tags::text(fmt::format("{}{}{}{}\n", header, syntax_.invoke->open, tool.name, kInvokeNameEnd)),
           tool.arguments}));
    }
    return tags::sequence({tags::one_of(std::move(options)), tags::text(fmt::format("{}\n", syntax_.invoke->close))});
  }

  Json json_call(std::string_view key) const {
    return call(R"({"name": )", fmt::format(R"(, "{}": )", key), "}", true);
  }

  Json list(std::string_view start, const Json& one, const Json& separator, std::string_view end) const {
    const Json more = several_ ? tags::any_number_of(tags::sequence({separator, one})) : tags::text("");
    return tags::sequence({tags::text(start), one, more, tags::text(end)});
  }

  Json json_list() const {
    return tags::sequence({tags::optional(tags::text(" ")), list("[", json_call("arguments"), tags::text(", "), "]")});
  }

  Json deepseek_call() const {
    const Json either = tags::one_of({call("", kDeepSeekSeparator, ""),
                                      call(fmt::format("function{}", kDeepSeekSeparator), "\n```json\n", "\n```")});
    return tags::sequence({tags::text(kDeepSeekCallOpen), either, tags::text(kDeepSeekCallClose)});
  }

  const ToolSyntax& syntax_;
  std::vector<OfferedTool> tools_;
  bool several_;
  Json newline_ = tags::optional(tags::text("\n"));
};

Json content_tag(const Json& schema, SchemaSet& set) {
  const SchemaOptions options{"the JSON schema"};
  const NarrowSchema narrow = narrow_schema(schema, options, set);
  return tags::ebnf(value_grammar(narrow.top, narrow.definitions, options, set));
}

// The parser would end a message at any of these.
Json message_text(const Channels& channels) { return tags::any_text({channels.ends.begin(), channels.ends.end()}); }

Json thinking_tag(const ReplyFormat& format) {
  const ThinkTags& think = format.think;
  const Channels* channels = format.tool_syntax.channels;
  const Json after = channels != nullptr ? tags::text(kHarmonyTurn) : tags::regex(R"(\n{0,2})");
  const Json text = channels != nullptr ? message_text(*channels) : tags::any_text({think.close});
  const Json thought = tags::sequence({text, tags::text(think.close), after});
  if (format.starts_in_reasoning) return thought;
  return format.has_reasoning ? tags::optional(tags::sequence({tags::text(think.open), thought})) : tags::text("");
}

}  // namespace

bool restricts_reply(const OutputRules& rules) {
  return rules.tool_choice == ToolChoice::kRequired || rules.schema != nullptr ||
         (allows_calls(rules) && std::ranges::any_of(*rules.tools, is_strict));
}

std::optional<std::string> reply_tag(const OutputRules& rules, const ReplyFormat& format, SchemaSet& set) {
  const bool forced = rules.tool_choice == ToolChoice::kRequired;
  const bool may_call = allows_calls(rules);
  if (forced && !may_call) fail(ErrorKind::kInput, "tool_choice asks for a call, but there are no tools");
  if (!restricts_reply(rules)) return std::nullopt;

  const ToolSyntax& syntax = format.tool_syntax;
  const bool has_channels = syntax.channels != nullptr && format.has_reasoning;
  std::vector<Json> answers;
  if (!forced && (rules.schema != nullptr || has_channels)) {
    const Json content = rules.schema != nullptr ? content_tag(*rules.schema, set) : message_text(*syntax.channels);
    answers.push_back(tags::sequence({tags::text(has_channels ? syntax.channels->answer : ""), content}));
  }
  if (may_call) {
    const bool several = rules.parallel_calls && (!forced || rules.tool_name.empty());
    const CallGrammar calls(syntax, offered_tools(rules, syntax, set), several);
    answers.push_back(forced || !answers.empty() ? calls.only_calls() : calls.text_or_calls());
  }
  return dump_json({{"type", "structural_tag"},
                    {"format", tags::sequence({thinking_tag(format), tags::one_of(std::move(answers))})}});
}

}  // namespace bitsmith
