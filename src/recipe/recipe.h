#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "base/file.h"
#include "base/json.h"
#include "blocks/tensor_info.h"
#include "quant/quantizer.h"

// What the user asks for: rules that give modules their bits. blueprint.h applies them to one model.
namespace bitsmith {

inline constexpr int kUnquantizedBits = 16;
inline constexpr int kMaxRecipeRules = 8192;

struct Rule {
  // A class name, or a pattern with * and ? over whole dotted parts of a module's path: "down_proj",
  // "layers.3.*.o_proj", a full path. Routers and other small gates match only a pattern that ends in their name.
  std::string match;
  int bits = 4;                  // or kUnquantizedBits
  std::optional<int> group;      // by default an earlier rule's, else 64
  std::optional<Method> method;  // by default an earlier rule's, else the recipe's
  bool must_match = false;       // matching no module of the model is an error
};

// A later rule wins. A module that no rule matches stays unquantized.
struct Recipe {
  std::string name;
  Method method = Method::kSearch;
  std::vector<Rule> rules;
  bool as_mlx_lm = false;  // store no tensor that mlx-lm's convert would not. It is no part of a recipe file

  // For every class, whatever the rules said.
  void force_method(Method forced);
};

bool rule_matches(std::string_view match, const TensorInfo& tensor);

// mixed-4bit, mixed-4bit-clip, or the path of a recipe file.
Recipe load_recipe(const std::string& name_or_path);
// --bits: one width for every matrix, and 8 bits for the routers. With `as_mlx_lm`, 8 bits for all that mlx-lm's
// convert protects in the model's family.
Recipe uniform_recipe(int bits, int group, bool as_mlx_lm = false);
// --set: "PATTERN=BITS" or "PATTERN=BITS/GROUP".
Rule parse_override(std::string_view text);

// `name` is the file, for errors. A top-level "notes" value is allowed and ignored.
Recipe parse_recipe(const Json& json, std::string_view name);
Json recipe_json(const Recipe& recipe);
// One rule a line. `notes` is any JSON value, or null for none.
void write_recipe(const fs::path& path, const Recipe& recipe, const Json& notes);

}  // namespace bitsmith
