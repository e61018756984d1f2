#include "recipe/recipe.h"

#include <fmt/ranges.h>
#include <fnmatch.h>

#include <algorithm>
#include <nlohmann/json.hpp>

#include "base/error.h"
#include "base/strings.h"

namespace bitsmith {

namespace {

constexpr int kRecipeVersion = 1;
constexpr size_t kMaxPatternLength = 200;
constexpr int64_t kMaxRecipeBytes = 16'000'000;

// Only * and ? are special in a rule, so brackets are escaped.
bool glob_matches(std::string_view pattern, const std::string& text) {
  std::string escaped;
  for (const char c : pattern) escaped += c == '[' || c == '\\' ? std::string{'\\', c} : std::string{c};
  return pattern.find('\0') == std::string_view::npos && fnmatch(escaped.c_str(), text.c_str(), 0) == 0;
}

// Beside the classes, these name small matrices by what they do, whatever a family calls them.
constexpr std::string_view kRouters = "routers", kGates = "gates", kProtected = "mlx_lm_protected";

bool is_class_name(std::string_view name) {
  for (int i = 0; i < kTensorClassCount; ++i) {
    if (class_name(static_cast<TensorClass>(i)) == name) return true;
  }
  return name == kRouters || name == kGates || name == kProtected;
}

std::string trimmed_lower_case(std::string_view text) { return lower_case(trimmed(text)); }

// Puts the pattern in its plain form too. `where` names the flag or the place in a file.
Rule checked_rule(Rule rule, ErrorKind kind, std::string_view where) {
  rule.match = trimmed_lower_case(rule.match);
  if (rule.match.ends_with(".weight")) rule.match.resize(rule.match.rfind('.'));
  if (rule.match.empty() || rule.match.size() > kMaxPatternLength) {
    fail(kind, "{}: the pattern must have 1 to {} characters", where, kMaxPatternLength);
  }
  if (rule.bits != kUnquantizedBits && std::ranges::count(kAffineBits, rule.bits) == 0) {
    fail(kind, "{}: {} bits are not supported; use 2, 3, 4, 5, 6 or 8, or 16 for unquantized", where, rule.bits);
  }
  if (rule.group && std::ranges::count(kAffineGroups, *rule.group) == 0) {
    fail(kind, "{}: a group size of {} is not supported; use 32, 64 or 128", where, *rule.group);
  }
  return rule;
}

void check_recipe_keys(const Json& object, std::initializer_list<std::string_view> known, std::string_view where) {
  if (!object.is_object()) fail(ErrorKind::kInput, "{} must be a JSON object", where);
  for (const auto& item : object.items()) {
    if (std::ranges::count(known, item.key()) > 0) continue;
    fail(ErrorKind::kInput, "{}: unknown key \"{}\"; the keys are {}", where, item.key(),
         fmt::format("{}", fmt::join(known, ", ")));
  }
}

std::optional<int> recipe_number(const Json& object, const char* key, std::string_view where) {
  if (!object.contains(key) || object[key].is_null()) return {};
  const double number = object[key].is_number() ? object[key].get<double>() : -1;
  if (number < 0 || number > 1e6 || number != std::floor(number)) {
    fail(ErrorKind::kInput, "{}: \"{}\" must be a small whole number, without quotes", where, key);
  }
  return static_cast<int>(number);
}

std::optional<Method> recipe_method(const Json& object, std::string_view where) {
  if (!object.contains("method") || object["method"].is_null()) return {};
  const Json& name = object["method"];
  const auto method = name.is_string() ? parse_method(trimmed_lower_case(name.get<std::string>())) : std::nullopt;
  if (!method) fail(ErrorKind::kInput, "{}: \"method\" must be rtn, clip, search or calibrated", where);
  return method;
}

Rule parse_rule(const Json& json, const std::string& where) {
  check_recipe_keys(json, {"match", "bits", "group_size", "method", "notes"}, where);
  const std::optional<int> bits = recipe_number(json, "bits", where);
  if (!bits || !json.contains("match") || !json["match"].is_string()) {
    fail(ErrorKind::kInput, "{} needs \"match\", a class or a pattern, and \"bits\"", where);
  }
  Rule rule = checked_rule(
      {json["match"].get<std::string>(), *bits, recipe_number(json, "group_size", where), recipe_method(json, where)},
      ErrorKind::kInput, where);
  // A recipe may name classes that a model lacks, but a pattern that finds nothing is a slip.
  rule.must_match = !is_class_name(rule.match);
  return rule;
}

Recipe mixed_recipe(const std::string& name, Method method, std::optional<Method> bulk_method) {
  return {name,
          method,
          {{"routed_experts", 4, 64, bulk_method},
           {"mlp", 4, 64, bulk_method},
           {"shared_expert", 6, 64},
           {"deltanet", 6, 64},
           {"attention", 6, 64},
           {"embeddings", 5, 64},
           {"head", 5, 64}}};
}

}  // namespace

void Recipe::force_method(Method forced) {
  method = forced;
  for (Rule& rule : rules) rule.method.reset();
}

bool rule_matches(std::string_view match, const TensorInfo& tensor) {
  if (!tensor.is_matrix() || tensor.never_quantized || tensor.copied) return false;
  const bool small_gate = tensor.tensor_class == TensorClass::kUnquantized;
  if (match == kRouters) return tensor.routes;
  if (match == kGates) return small_gate && !tensor.routes;
  if (match == kProtected) return tensor.mlx_lm_protects;
  if (is_class_name(match)) return match == class_name(tensor.tensor_class);
  if (match.starts_with("model.language_model.")) match.remove_prefix(std::string_view("model.language_model.").size());
  if (small_gate && match.ends_with('*')) return false;
  // The dots around both make the pattern cover whole parts of the path.
  const std::string pattern = fmt::format("*.{}.{}", match, small_gate ? "" : "*");
  std::string path = fmt::format(".{}.", tensor.name);
  if (glob_matches(pattern, path)) return true;
  // Experts also go by their name in a source.
  for (const std::string_view stack : {"switch_mlp", "experts.switch_glu"}) {
    const size_t place = path.rfind(stack);
    if (place != std::string::npos) return glob_matches(pattern, path.replace(place, stack.size(), "experts"));
  }
  return false;
}

Recipe load_recipe(const std::string& name_or_path) {
  const std::string name = trimmed_lower_case(name_or_path);
  if (name == "mixed-4bit") return mixed_recipe(name, Method::kSearch, {});
  if (name == "mixed-4bit-clip") return mixed_recipe(name, Method::kRtn, Method::kClip);
  if (!fs::exists(name_or_path)) {
    fail(name.ends_with(".json") ? ErrorKind::kInput : ErrorKind::kUsage,
         "--recipe {}: no such recipe or file; use mixed-4bit, mixed-4bit-clip or a recipe file", name_or_path);
  }
  const Json json = parse_json(read_file(name_or_path, kMaxRecipeBytes), name_or_path);
  // A build's bitsmith.json holds the recipe that made it.
  Recipe recipe =
      parse_recipe(json.contains("bitsmith") && json.contains("recipe") ? json["recipe"] : json, name_or_path);
  if (recipe.name.empty()) recipe.name = fs::path(name_or_path).stem().string();
  return recipe;
}

Recipe uniform_recipe(int bits, int group, bool as_mlx_lm) {
  checked_rule({"*", bits}, ErrorKind::kUsage, "--bits");
  checked_rule({"*", bits, group}, ErrorKind::kUsage, "--group-size");
  Recipe recipe{fmt::format("uniform-{}bit", bits)};
  recipe.as_mlx_lm = as_mlx_lm;
  recipe.rules = {{"*", bits, group}, {std::string(kGates), bits, group}};
  if (as_mlx_lm) recipe.rules.push_back({std::string(kRouters), bits, group});
  if (bits != kUnquantizedBits) recipe.rules.push_back({std::string(as_mlx_lm ? kProtected : kRouters), 8, 64});
  return recipe;
}

Rule parse_override(std::string_view text) {
  const auto refuse = [&] {
    fail(ErrorKind::kUsage, "--set {}: write PATTERN=BITS or PATTERN=BITS/GROUP, such as down_proj=6/32", text);
  };
  const auto number = [&](std::string_view part) {
    const std::optional<int> value = parse_integer<int>(trimmed(part));
    if (!value) refuse();
    return *value;
  };
  const size_t equals = text.rfind('=');
  if (equals == std::string_view::npos) refuse();
  const std::string_view width = text.substr(equals + 1);
  const size_t slash = width.find('/');
  Rule rule{.match = std::string(text.substr(0, equals)), .bits = number(width.substr(0, slash)), .must_match = true};
  if (slash != std::string_view::npos) rule.group = number(width.substr(slash + 1));
  return checked_rule(rule, ErrorKind::kUsage, fmt::format("--set {}", text));
}

Recipe parse_recipe(const Json& json, std::string_view name) {
  check_recipe_keys(json, {"version", "name", "method", "rules", "notes"}, name);
  const int version = recipe_number(json, "version", name).value_or(kRecipeVersion);
  if (version != kRecipeVersion) {
    fail(ErrorKind::kInput, "{} is a version {} recipe, and this program reads version {}; update bitsmith", name,
         version, kRecipeVersion);
  }
  if (!json.contains("rules") || !json["rules"].is_array() || json["rules"].size() > kMaxRecipeRules) {
    fail(ErrorKind::kInput, "{}: \"rules\" must be a list of at most {} rules", name, kMaxRecipeRules);
  }
  Recipe recipe;
  if (json.contains("name") && json["name"].is_string()) recipe.name = json["name"].get<std::string>();
  recipe.method = recipe_method(json, name).value_or(Method::kSearch);
  for (const Json& rule : json["rules"]) {
    recipe.rules.push_back(parse_rule(rule, fmt::format("{}: rule {}", name, recipe.rules.size() + 1)));
  }
  return recipe;
}

Json recipe_json(const Recipe& recipe) {
  Json json;
  json["version"] = kRecipeVersion;
  json["name"] = recipe.name;
  json["method"] = method_name(recipe.method);
  json["rules"] = Json::array();
  for (const Rule& rule : recipe.rules) {
    Json& entry = json["rules"].emplace_back();
    entry["match"] = rule.match;
    entry["bits"] = rule.bits;
    if (rule.group) entry["group_size"] = *rule.group;
    if (rule.method) entry["method"] = method_name(*rule.method);
  }
  return json;
}

void write_recipe(const fs::path& path, const Recipe& recipe, const Json& notes) {
  const Json json = recipe_json(recipe);
  std::string text = "{\n";
  for (const char* key : {"version", "name", "method"})
    text += fmt::format("  \"{}\": {},\n", key, dump_json(json[key]));
  if (!notes.is_null()) text += fmt::format("  \"notes\": {},\n", dump_json(notes));
  text += "  \"rules\": [";
  for (const Json& rule : json["rules"])
    text += fmt::format("{}\n    {}", text.ends_with('[') ? "" : ",", dump_json(rule));
  write_file(path, text + "\n  ]\n}\n");
}

}  // namespace bitsmith
