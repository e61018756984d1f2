#include "text/call_writer.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <nlohmann/json.hpp>

#include "base/strings.h"

namespace bitsmith {

namespace {

class CallWriter {
 public:
  CallWriter(const ToolSyntax& syntax, std::string_view source, FunctionRef<std::string(std::string_view)> tag)
      : syntax_(syntax), source_(source), tag_(tag) {}

  std::string write(std::span<const ToolCall> calls) const {
    const bool other = !syntax_.other_open.empty() && !syntax_.whole_reply && contains(source_, syntax_.other_open);
    const std::string open = tag_(other ? syntax_.other_open : syntax_.open), close = tag_(syntax_.close);
    std::vector<std::string> bodies;
    for (const ToolCall& call : calls) bodies.push_back(body(call.name, Json::parse(call.arguments)));
    if (syntax_.repeats)
      return fmt::format("{}{}{}", open, fmt::join(bodies, close + (close.empty() ? "" : "\n") + open), close);
    if (syntax_.start == "[") return fmt::format("{}[{}]{}", open, fmt::join(bodies, ", "), close);
    return fmt::format("{}{}{}", open,
                       fmt::join(bodies, syntax_.body == CallBody::kDeepSeek || syntax_.invoke != nullptr ? "" : "\n"),
                       close);
  }

 private:
  enum class Language { kJson, kPython, kGemma };

  template <class Write>
  static std::string each(const Json& members, std::string_view separator, const Write& write) {
    std::vector<std::string> parts;
    for (const auto& [key, value] : members.items()) parts.push_back(write(key, value));
    return fmt::format("{}", fmt::join(parts, separator));
  }

  // JSON has the spaces that Python gives it, as in the models' training.
  std::string literal(const Json& given, Language language) const {
    const bool gemma = language == Language::kGemma;
    if (given.is_structured()) {
      const std::string items = each(given, gemma ? "," : ", ", [&](const std::string& key, const Json& value) {
        return (given.is_array() ? "" : gemma ? key + ":" : dump_json(key) + ": ") + literal(value, language);
      });
      return given.is_array() ? "[" + items + "]" : "{" + items + "}";
    }
    if (gemma && given.is_string()) return tag_(kGemmaQuote) + given.get<std::string>() + tag_(kGemmaQuote);
    if (language != Language::kPython || given.is_number() || given.is_string()) return dump_json(given);
    return given.is_null() ? "None" : given == true ? "True" : "False";
  }

  std::string json(const Json& value) const { return literal(value, Language::kJson); }
  std::string raw(const Json& value) const { return value.is_string() ? value.get<std::string>() : json(value); }

  std::string body(const std::string& name, const Json& arguments) const {
    switch (syntax_.body) {
      case CallBody::kXml:
        return fmt::format("\n{}{}>\n{}{}\n", kFunctionOpen, name,
                           each(arguments, "",
                                [&](const std::string& key, const Json& value) {
                                  return fmt::format("{}{}>\n{}\n{}\n", kParameterOpen, key, raw(value),
                                                     kParameterClose);
                                }),
                           kFunctionClose);
      case CallBody::kInvoke:
        return fmt::format("\n{}{}{}\n{}{}\n", kPlainInvoke.open, name, kInvokeNameEnd,
                           each(arguments, "",
                                [&](const std::string& key, const Json& value) {
                                  return fmt::format("{}{}{}{}{}\n", kPlainInvoke.parameter_open, key, kInvokeNameEnd,
                                                     raw(value), kParameterClose);
                                }),
                           kPlainInvoke.close);
      case CallBody::kArgumentTags:
        return name + each(arguments, "", [&](const std::string& key, const Json& value) {
                 return tag_(kKeyOpen) + key + tag_(kKeyClose) + tag_(kValueOpen) + raw(value) + tag_(kValueClose);
               });
      case CallBody::kPythonList:
      case CallBody::kPythonLines:
        return fmt::format("{}({})", name, each(arguments, ", ", [&](const std::string& key, const Json& value) {
                             return key + "=" + literal(value, Language::kPython);
                           }));
      case CallBody::kGemma: return fmt::format("{}{}{}", kGemmaCall, name, literal(arguments, Language::kGemma));
      case CallBody::kMistral: return name + tag_(kMistralArguments) + json(arguments);
      case CallBody::kDeepSeek:
        return tag_(kDeepSeekCallOpen) +
               (contains(source_, "```json")
                    ? fmt::format("function{}{}\n```json\n{}\n```", tag_(kDeepSeekSeparator), name, json(arguments))
                    : name + tag_(kDeepSeekSeparator) + json(arguments)) +
               tag_(kDeepSeekCallClose);
      case CallBody::kBareJson: return json({{"name", name}, {"parameters", arguments}});
      case CallBody::kJsonList: return json({{"name", name}, {"arguments", arguments}});
      default: return "\n" + json({{"name", name}, {"arguments", arguments}}) + "\n";
    }
  }

  const ToolSyntax& syntax_;
  std::string_view source_;
  FunctionRef<std::string(std::string_view)> tag_;
};

}  // namespace

std::string write_calls(std::span<const ToolCall> calls, const ToolSyntax& syntax, std::string_view template_source,
                        FunctionRef<std::string(std::string_view)> tag) {
  return CallWriter(syntax, template_source, tag).write(calls);
}

}  // namespace bitsmith
