#pragma once

#include <optional>
#include <string>
#include <vector>

#include "report/report.h"

namespace bitsmith {

// What `bitsmith quantize` takes, flag for flag. Errors name the flags.
struct QuantizeJob {
  std::string source;  // a folder or a hub name
  std::string revision = "main";
  std::optional<std::string> adapter;
  std::string output;                 // may be empty in a dry run
  std::optional<std::string> recipe;  // a name or a file; mixed-4bit unless bits or a target are given
  std::optional<int> bits, group_size;
  std::optional<std::string> method;
  std::vector<std::string> calibration;
  std::optional<int64_t> calibration_tokens;
  std::optional<int64_t> target_bytes, max_decode_bytes;
  std::optional<double> target_bits_per_weight;
  std::optional<int> probes;
  std::optional<int64_t> probe_tokens;
  std::vector<std::string> overrides;  // PATTERN=BITS[/GROUP]
  std::optional<std::string> dtype;    // bfloat16, float16 or float32
  std::optional<std::string> repo, base_model;
  std::optional<int64_t> max_memory;
  bool keep_vision = false, text_only = false, overwrite = false, dry_run = false;
  bool protect_as_mlx_lm = false;  // for `convert`; see uniform_recipe
  bool keep_mtp = false;
};

// report_json and format_report present the result.
Report run_quantize(const QuantizeJob& job, Backend& backend);

// What mlx-lm's `convert` takes.
struct ConvertJob {
  std::string source, revision = "main", output = "mlx_model";
  bool quantize = false, dequantize = false;
  std::optional<int> bits, group_size;
  std::optional<std::string> dtype, method;
};

// Without `quantize`, the result is an unquantized MLX checkpoint.
Report run_convert(const ConvertJob& job, Backend& backend);

// These two take folders or hub names. `source` may be empty.
Report run_report(const std::string& model, const std::string& source, Backend& backend);
void run_dequantize(const std::string& model, const std::string& output, bool overwrite, Backend& backend);

}  // namespace bitsmith
