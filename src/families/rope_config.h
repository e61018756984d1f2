#pragma once

#include "blocks/rotary.h"
#include "families/family.h"

namespace bitsmith {

// The rotary settings of a config. transformers 5 nests them all under rope_parameters; before it, the base stood
// beside rope_scaling.
class RopeConfig {
 public:
  explicit RopeConfig(const ConfigFields& fields)
      : RopeConfig(fields, fields.object("rope_parameters"), fields.object("rope_scaling"), "rope_theta") {}
  // For a family with several rotaries. `base_key` is this one's base in `fields`.
  RopeConfig(ConfigFields fields, ConfigFields parameters, const ConfigFields& scaling, const char* base_key);

  // default, dynamic, linear, llama3 or yarn.
  std::string type() const;
  double base() const;
  // The share of each head that is rotated.
  double fraction() const;
  // The positions that the model can run.
  int64_t context() const;
  // A fraction below 1 is an error unless `partial` is set.
  Rotary rotary(int head_dim, bool partial = false) const;
  // Without any scaling, whatever the type, for a family that has one of its own.
  Rotary unscaled(int head_dim, bool partial = false) const;
  // The object that holds the scaling.
  const ConfigFields& settings() const { return scaling_; }
  // Accepts YaRN's `truncate: false`, and says whether to round the ends of its ramp.
  void set_truncation(bool truncate) { truncate_ = truncate; }

  // All settings in one object, as rope_parameters.
  Json parameters() const;
  // As rope_scaling: null if there is none.
  Json scaling() const;
  // Finds what mlx-lm's rotary would read otherwise.
  void check(LoaderFindings& findings) const;

 private:
  const ConfigFields& holder(const char* key) const;
  int listed_positions() const { return fields_.size("max_position_embeddings", kMaxPositions); }
  double original_positions() const;
  bool has_yarn_weights() const;
  float yarn_magnitude() const;
  std::vector<double> plain_frequencies(int head_dim, bool partial) const;
  void apply_llama3(std::vector<double>& frequencies) const;
  void apply_yarn(std::vector<double>& frequencies) const;

  ConfigFields fields_, parameters_, scaling_;
  const char* base_key_;
  std::optional<bool> truncate_;
};

}  // namespace bitsmith
