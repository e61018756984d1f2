#pragma once

#include "corpus/shipped_text.h"
#include "job/build_effort.h"
#include "job/option.h"

namespace bitsmith {

// Every option of the commands that run a job. The flags, their help, Python's keywords, the card's command and the
// keys for resuming all come from here. The card's command has them in this order.
struct Options : OptionTable {
  using OptionTable::OptionTable;

  static constexpr Commands kWriting = cmd::kBuild | cmd::kQuantize;
  static constexpr Commands kPlanning = kWriting | cmd::kPlan;
  static constexpr Commands kScoring = cmd::kBuild | cmd::kEval;
  static constexpr Commands kOwn = cmd::kAll - cmd::kConvert;  // `convert` keeps to mlx-lm's flags
  static constexpr Commands kFixedBits = cmd::kQuantize | cmd::kConvert;

  // clang-format off
  Text source{*this, "SOURCE", cmd::kAll,
      "The unquantized model, a folder or a Hugging Face name: BF16, F16, F32, FP8, GPTQ, AWQ or compressed-tensors",
      {.changes = changes::kScores, .reads = Reads::kModel, .required = true,
       .variants = {{cmd::kConvert, "--hf-path,--model"}, {cmd::kEval, "--teacher"}}}};
  Text output{*this, "-o,--output", kPlanning | cmd::kConvert, "The folder to write; for 'plan', the recipe",
      {.value = "PATH", .variants = {{cmd::kConvert, "--mlx-path", "mlx_model"}}}};
  Text revision{*this, "--revision", cmd::kAll, "The source's branch, tag or commit, if it is a Hugging Face name",
      {.preset = "main"}};
  Text adapter{*this, "--adapter", kOwn, "A PEFT or mlx-lm LoRA to merge into the source first",
      {.value = "FOLDER", .changes = changes::kFiles, .reads = Reads::kModel}};
  Text chat_template{*this, "--chat-template", cmd::kAll, "A Jinja file to take the place of the source's chat template",
      {.value = "FILE", .changes = changes::kText, .reads = Reads::kFile}};

  Switch quantize{*this, "-q,--quantize", cmd::kConvert, "Quantize; without it the weights keep their precision",
      {.changes = changes::kFiles}};
  Switch dequantize{*this, "-d,--dequantize", cmd::kConvert, "Turn a quantized model into an unquantized MLX one",
      {.changes = changes::kFiles}};
  Text recipe{*this, "--recipe", cmd::kQuantize, "mixed-4bit, mixed-4bit-clip, a recipe file or a build's bitsmith.json",
      {.preset = "mixed-4bit", .changes = changes::kFiles}};
  Count bits{*this, "--bits", kFixedBits, "One width for all that mlx-lm quantizes",
      {.preset = "4", .changes = changes::kFiles, .choices = {"2", "3", "4", "5", "6", "8", "16"},
       .variants = {{cmd::kConvert, "--q-bits"}}}};
  Count group_size{*this, "--group-size", kFixedBits, "With one width: the weights that share a scale",
      {.preset = "64", .changes = changes::kFiles, .choices = {"32", "64", "128"},
       .variants = {{cmd::kConvert, "--q-group-size"}}}};
  Text effort{*this, "--effort", kPlanning, "How much text to measure, fit and score on; a dry run gives the time of each",
      {.preset = "standard", .changes = changes::kMeasurements, .choices = build_effort_names()}};
  Size max_decode_size{*this, "--max-decode-size", kPlanning, "With a target: the most weight bytes that one token may read",
      {.value = "SIZE", .changes = changes::kFiles}};
  Count probes{*this, "--probes", kPlanning, "With a target: the most probes; with standard effort, five for each role",
      {.changes = changes::kMeasurements, .most = 900}};  // each may hold a file open
  Count probe_tokens{*this, "--probe-tokens", kPlanning, "With a target: the tokens that each probe runs on; by default, --effort decides",
      {.changes = changes::kMeasurements, .least = 16, .most = 1'048'576}};
  List overrides{*this, "--set", kPlanning, "Fix the bits of the modules that match; may be repeated",
      {.value = "PATTERN=BITS[/GROUP]", .changes = changes::kFiles, .one_value_each = true}};
  Text method{*this, "--method", kFixedBits | cmd::kPlan, "By default the recipe's, else search; rtn gives mlx-lm's own bytes",
      {.changes = changes::kFiles, .choices = {"rtn", "clip", "search", "calibrated"},
       .variants = {{.commands = cmd::kConvert, .choices = {"rtn", "clip", "search"}}}}};
  List calibration{*this, "--calibration", kPlanning, 
      "Text or chats to measure and fit on; implies the calibrated method. 'builtin' is the text that comes with bitsmith",
      {.value = "FILE", .preset = kShippedText, .changes = changes::kFiles, .reads = Reads::kFile, .builtin = kShippedText}};
  Count calibration_tokens{*this, "--calibration-tokens", kPlanning, "How many tokens to calibrate on",
      {.changes = changes::kFiles, .most = 16'777'216}};
  Text dtype{*this, "--dtype", kPlanning | cmd::kConvert, "For scales and unquantized tensors; by default the source's",
      {.changes = changes::kFiles, .choices = {"bfloat16", "float16"},
       .variants = {{.commands = cmd::kConvert, .choices = {"bfloat16", "float16", "float32"}}}}};
  Switch keep_vision{*this, "--keep-vision", kPlanning, "Carry the vision tower along, for LM Studio and mlx-vlm; build's default",
      {.changes = changes::kWeights}};
  Switch text_only{*this, "--text-only", kPlanning, "Drop the vision tower; the default but in 'build'",
      {.changes = changes::kFiles}};
  Switch keep_mtp{*this, "--keep-mtp", kWriting, "Also write the multi-token prediction head, to OUT-mtp, for --draft mtp",
      {.changes = changes::kFiles}};
  Text repo{*this, "--repo", kWriting, "For the card: where the model will be published",
      {.value = "OWNER/NAME", .changes = changes::kFiles}};
  Text base_model{*this, "--base-model", kWriting, "For the card: the hub's name for a source that is a folder",
      {.value = "OWNER/NAME", .changes = changes::kFiles}};
  List target_size{*this, "--target-size", kPlanning,
      "Measure, then choose the best bits that fit, such as 20GB. 'build' takes several; {} in -o and --repo stands for each",
      {.value = "SIZE", .changes = changes::kFiles, .typed_sizes = true,
       .variants = {{.commands = kPlanning - cmd::kBuild, .single = true}}}};
  List target_bpw{*this, "--target-bpw", kPlanning, "The same in bits per weight, scales included",
      {.value = "X", .changes = changes::kFiles, .variants = {{.commands = kPlanning - cmd::kBuild, .single = true}}}};
  Text writer{*this, "--writer", kPlanning, "A model to write the text that is not given, in place of 'builtin'",
      {.value = "MODEL", .changes = changes::kText, .reads = Reads::kModel}};

  List models{*this, "--compare", kScoring, "Finished models to score: folders, hub names or .gguf files",
      {.value = "MODEL", .changes = changes::kScores,
       .variants = {{.commands = cmd::kEval, .names = "MODEL", .required = true}}}};
  List text{*this, "--text", kScoring, "Text to score, which calibration must not read. 'builtin' comes with bitsmith",
      {.value = "FILE", .preset = kShippedText, .changes = changes::kFiles, .reads = Reads::kFile, .builtin = kShippedText}};
  Count max_tokens{*this, "--max-tokens", kScoring,
      "Tokens to take from each --text; by default all in 'eval', and up to 8192 together in 'build'",
      {.changes = changes::kFiles, .most = 100'000'000}};
  Count context{*this, "--context", kScoring, "Tokens in a window; its second half is scored",
      {.preset = "512", .changes = changes::kFiles, .least = 4, .most = 100'000'000}};
  List tasks{*this, "--tasks", kScoring, "Multiple-choice files, such as ARC, HellaSwag, MMLU, PIQA or Winogrande",
      {.value = "FILE", .changes = changes::kFiles, .reads = Reads::kFile}};
  Count max_items{*this, "--max-items", kScoring, "Items to take from each task file, spread over it",
      {.changes = changes::kFiles}};
  Text activations{*this, "--activations", cmd::kEval,
      "The models' activations; int8 is what generate uses, and int16 is what build uses: nearly exact, and faster than float on x86",
      {.preset = "float", .choices = {"float", "int8", "bf16", "int16"}}};
  Text chart{*this, "--chart", cmd::kPlan | cmd::kEval, "Write an SVG of sensitivity by layer, or of KL against size",
      {.value = "FILE"}};
  Switch update_card{*this, "--update-card", cmd::kEval, "Write the figures into the README.md of each bitsmith build"};

  Size max_memory{*this, "--max-memory", kOwn, "Stay within this much memory; by default, three quarters of the machine's",
      {.value = "SIZE"}};
  Switch overwrite{*this, "--overwrite", kOwn, "Replace an earlier model, recipe or chart, and drop other commands' saved work"};
  Switch no_cache{*this, "--no-cache", kOwn, "Neither use nor add to the cache of text, measurements and passes"};
  Switch dry_run{*this, "--dry-run", kOwn, "Read no weights, and print each phase's time, memory and disk"};
  Switch json{*this, "--json", cmd::kAll, "Print the result as JSON"};

  Text q_mode{*this, "--q-mode", cmd::kConvert, "Only affine is supported", {.preset = "affine", .choices = {"affine"}}};
  Text quant_predicate{*this, "--quant-predicate", cmd::kConvert, "",
      {.refusal = "'bitsmith quantize --target-bpw' mixes bits by measurement"}};
  Text upload_repo{*this, "--upload-repo", cmd::kConvert, "", {.refusal = "upload the folder with 'hf upload'"}};
  Switch trust_remote_code{*this, "--trust-remote-code", cmd::kConvert, "",
      {.refusal = "no model's code is ever run, so leave it out"}};
  // clang-format on
};

}  // namespace bitsmith
