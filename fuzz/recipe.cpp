#include "recipe/recipe.h"

#include <nlohmann/json.hpp>

#include "target.h"

void bitsmith::fuzz(std::string_view input) {
  if (!input.starts_with('{')) {
    parse_override(input);
    return;
  }
  const Json written = recipe_json(parse_recipe(parse_json(input, "input"), "input"));
  BITSMITH_CHECK(recipe_json(parse_recipe(written, "input")) == written);
}
