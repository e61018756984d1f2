#include "plan/measurements.h"

#include <nlohmann/json.hpp>

namespace bitsmith {

Json measurements_json(const Measurements& measurements) {
  Json json;

  json["probe_bits"] = measurements.probe_bits;
  json["probes"] = measurements.probes;
  json["scored_tokens"] = measurements.scored_tokens;
  json["tensors"] = Json::array();
  for (const TensorSensitivity& tensor : measurements.tensors) {
    Json& entry = json["tensors"].emplace_back();
    entry["name"] = tensor.name;
    entry["kl"] = tensor.kl;
    for (const auto& [spec, ratio] : tensor.errors)
      entry["errors"].push_back(Json::array({spec.bits, spec.group, ratio}));
  }
  return json;
}

Measurements parse_measurements(const Json& json) {
  Measurements measurements{json.at("probe_bits"), json.at("probes"), json.at("scored_tokens")};
  for (const Json& entry : json.at("tensors")) {
    TensorSensitivity tensor{entry.at("name"), entry.at("kl")};
    for (const Json& error : entry.at("errors")) tensor.errors.push_back({{error.at(0), error.at(1)}, error.at(2)});
    measurements.tensors.push_back(std::move(tensor));
  }
  return measurements;
}

}  // namespace bitsmith
