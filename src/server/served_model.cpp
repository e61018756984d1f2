#include "server/served_model.h"

#include <nlohmann/json.hpp>

#include "server/api_error.h"
#include "server/shared_fields.h"

namespace bitsmith {

void read_generation_config(const std::filesystem::path& folder, RequestDefaults& defaults) {
  const std::filesystem::path path = folder / "generation_config.json";
  Json config = read_json(path);
  if (!config.is_object()) fail(ErrorKind::kInput, "{}: not a JSON object", path.string());
  if (member_or_null(config, "do_sample") == false) config.erase("temperature");
  try {
    Fields fields(config);
    if (const auto samples = fields.boolean("do_sample")) defaults.sampling.temperature = *samples ? 1 : 0;
    read_common_sampling(fields, defaults.sampling);
    if (const auto count = fields.integer("max_new_tokens", 1, INT64_MAX)) defaults.max_tokens = count;
  } catch (const ApiError& error) {
    fail(ErrorKind::kInput, "{}: {}", path.string(), error.what());
  }
}

}  // namespace bitsmith
