#include "report/loader_rules.h"

#include <nlohmann/json.hpp>

namespace bitsmith {

namespace {

bool ollama_takes(const Json& config) {
  const Json settings = config.value("quantization", Json());
  if (!settings.contains("bits")) return true;
  return !has_mixed_quantization(config) && (settings["bits"] == 4 || settings["bits"] == 8);
}

}  // namespace

LoaderFindings check_for_loaders(const Json& config, BuildContents contents) {
  LoaderFindings findings = check_config_for_mlx(config);
  const ModelConfig model = parse_model_config(config, "config.json");
  if (model.vision && !contents.has_tower) {
    findings.notes.emplace_back(
        "there is no vision tower, so LM Studio's pinned mlx-vlm (0.6.12) and Swift's vision loader refuse this model; "
        "if the source has one, 'build' keeps it, as does 'quantize --keep-vision'");
  }
  if (model.repeats_embedding && model.tied_embeddings && contents.has_unrepeated_embedding) {
    findings.notes.emplace_back(
        "mlx-vlm, which LM Studio uses, refuses this model unless its quantized embedding is stored as lm_head too, "
        "as 'build' and 'quantize' store it");
  }
  if (!ollama_takes(config)) {
    findings.notes.emplace_back("Ollama takes no mixed build: it gives every tensor one format, of 4 or 8 bits");
  }
  return findings;
}

}  // namespace bitsmith
