#include "cli/model_flags.h"

#include "base/units.h"

namespace bitsmith {

std::vector<Argument> ModelFlags::arguments(QuantizeJob& job, const std::vector<Argument>& own) {
  std::vector<Argument> all = {
      {"SOURCE", &job.source, "A folder or a Hugging Face name: BF16, F16, F32, FP8, GPTQ, AWQ or compressed-tensors",
       true},
      {"-o,--output", &job.output, "The folder to write"},
  };
  all.insert(all.end(), own.begin(), own.end());
  const Argument rest[] = {
      {"--calibration-tokens", &job.calibration_tokens, "How many tokens to calibrate on"},
      adapter_argument(job.adapter),
      {"--revision", &job.revision, "The branch, tag or commit of a Hugging Face name"},
      {.names = "--max-decode-size",
       .target = &max_decode_size_,
       .help = "With a target: the most weight bytes that one token may read",
       .value_name = "SIZE"},
      {"--probes", &job.probes, "With a target: the most probes, as in 'plan'"},
      {"--probe-tokens", &job.probe_tokens, "With a target: the tokens that each probe runs on"},
      {.names = "--set",
       .target = &job.overrides,
       .help = "Override the modules that match; may be repeated",
       .value_name = "PATTERN=BITS[/GROUP]",
       .one_value_each = true},
      {.names = "--dtype",
       .target = &job.dtype,
       .help = "For scales and unquantized tensors; by default the source's",
       .choices = {"bfloat16", "float16"}},
      {"--keep-vision", &job.keep_vision, "Carry the vision tower along, for LM Studio and mlx-vlm; build's default"},
      {"--text-only", &job.text_only, "Drop the vision tower; quantize's default"},
      {"--keep-mtp", &job.keep_mtp, "Also write the multi-token prediction head, to OUT-mtp, for --draft mtp"},
      {.names = "--repo",
       .target = &job.repo,
       .help = "For the card: where the model will be published",
       .value_name = "OWNER/NAME"},
      {.names = "--base-model",
       .target = &job.base_model,
       .help = "For the card: the hub's name for a source that is a folder",
       .value_name = "OWNER/NAME"},
      {.names = "--max-memory", .target = &max_memory_, .help = "Stay within this much memory", .value_name = "SIZE"},
      {"--overwrite", &job.overwrite, "Replace a model in the output folder"},
      {"--dry-run", &job.dry_run, "Read no weights, and print the size and each phase's time, memory and disk"},
  };
  all.insert(all.end(), std::begin(rest), std::end(rest));
  return all;
}

void ModelFlags::complete(QuantizeJob& job) const {
  if (max_decode_size_) job.max_decode_bytes = parse_size(*max_decode_size_, "--max-decode-size");
  if (max_memory_) job.max_memory = parse_size(*max_memory_, "--max-memory");
}

Argument adapter_argument(std::optional<std::string>& adapter) {
  return {.names = "--adapter",
          .target = &adapter,
          .help = "A PEFT or mlx-lm LoRA to merge into the unquantized model first",
          .value_name = "FOLDER"};
}

}  // namespace bitsmith
