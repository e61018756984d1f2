#include <nlohmann/json.hpp>

#include "families/family.h"
#include "target.h"

void bitsmith::fuzz(std::string_view input) {
  const ModelConfig config = parse_model_config(parse_json(input, "input"), "input");
  BITSMITH_CHECK(config.layer_count() > 0 && config.vocab > 0);
}
