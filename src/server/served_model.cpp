#include "server/served_model.h"

#include <nlohmann/json.hpp>

#include "server/api_error.h"
#include "server/fields.h"

namespace bitsmith {

void read_generation_config(const std::filesystem::path& folder, RequestDefaults& defaults) {
  const std::filesystem::path path = folder / "generation_config.json";
  const Json config = read_json(path);
  if (!config.is_object()) fail(ErrorKind::kInput, "{}: not a JSON object", path.string());
  try {
    Fields fields(config);
    Sampling& sampling = defaults.sampling;
    const auto read = [&](std::string_view name, double& target, double low, double high) {
      target = fields.number(name, low, high).value_or(target);
    };
    const std::optional<bool> samples = fields.boolean("do_sample");
    if (samples) sampling.temperature = *samples ? 1 : 0;
    if (samples != false) read("temperature", sampling.temperature, 0, 100);
    read("top_p", sampling.top_p, 0, 1);
    read("min_p", sampling.min_p, 0, 1);
    read("repetition_penalty", sampling.repetition_penalty, 0, 100);
    read("presence_penalty", sampling.presence_penalty, -2, 2);
    read("frequency_penalty", sampling.frequency_penalty, -2, 2);
    if (const auto count = fields.integer("top_k", -1, INT32_MAX))
      sampling.top_k = std::max(0, static_cast<int>(*count));
    if (const auto count = fields.integer("max_new_tokens", 1, INT64_MAX)) defaults.max_tokens = count;
  } catch (const ApiError& error) {
    fail(ErrorKind::kInput, "{}: {}", path.string(), error.what());
  }
}

}  // namespace bitsmith
