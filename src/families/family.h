#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "families/config_fields.h"
#include "families/model_config.h"

namespace bitsmith {

// Where stock loaders would refuse a folder, or compute something else than bitsmith does.
struct LoaderFindings {
  std::vector<std::string> problems;
  std::vector<std::string> notes;  // limits of loaders that are no fault of the folder

  void require(bool holds, std::string problem) {
    if (!holds) problems.push_back(std::move(problem));
  }
  void note_if(bool applies, std::string note) {
    if (applies) notes.push_back(std::move(note));
  }
};

// All that is particular to one architecture. `fields` are the text model's, with the family's defaults.
class Family {
 public:
  virtual ~Family() = default;

  virtual std::vector<std::string_view> model_types() const = 0;
  // Other names of those, each with the one that it stands for. Builds get the latter, which more loaders know.
  virtual std::vector<std::pair<std::string_view, std::string_view>> aliases() const { return {}; }
  // transformers' values for absent keys, as a JSON object.
  virtual std::string_view defaults(std::string_view /*model_type*/) const { return {}; }
  virtual int layer_count(const ConfigFields& fields) const { return fields.size("num_hidden_layers", kMaxLayers); }
  // Fills in config.layers, which come empty but numbered, and whatever else differs from ModelConfig's defaults.
  // An option that would change the maths and is not implemented is an error.
  virtual void describe(const ConfigFields& fields, ModelConfig& config) const = 0;
  // Edits `json`, a copy of the whole config, so that it says the same in the keys that MLX loaders read.
  // By default it writes Llama's sizes and rotary settings.
  virtual void write_mlx_config(const ConfigFields& fields, const ModelConfig& config, Json& json) const;
  // Holds the config of an MLX folder to what the loaders implement.
  virtual void check(const ConfigFields& fields, const ModelConfig& config, const Json& json,
                     LoaderFindings& findings) const = 0;
  // For `synth --layers`. `text` is a copy of the fields, in which the count and the lists by layer are changed
  // already.
  virtual void change_layer_count(const ConfigFields& /*fields*/, int /*layers*/, Json& /*text*/) const {}
};

// These find the family by model_type. `name` is the file, for errors.
ModelConfig parse_model_config(const Json& json, std::string_view name, bool as_mlx_lm = false,
                               std::vector<float> rotary_divisors = {});
// The same model with fewer or more layers.
Json with_layer_count(const Json& json, int layers);
// A model that MLX loaders cannot express is an error.
Json config_for_mlx(const Json& json);
LoaderFindings check_config_for_mlx(const Json& json);
// Whether a config's quantization gives any module a form of its own.
bool has_mixed_quantization(const Json& json);

}  // namespace bitsmith
