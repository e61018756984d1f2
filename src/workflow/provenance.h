#pragma once

#include <span>
#include <string>

#include "base/file.h"
#include "base/json.h"
#include "workflow/quantize_job.h"
#include "workflow/source.h"

// What a build's bitsmith.json says of where it came from.
namespace bitsmith {

inline constexpr const char* kCalibrationFilesKey = "calibration_files";

// The name of a file or folder, with only as many of the folders above it as set it apart from `others`.
std::string published_path(const std::string& path, std::span<const std::string> others);

// The published path among `all`, size and SHA-256 of each file. Pipes are left out, as they can be read only once.
Json text_files_json(std::span<const std::string> files, std::span<const std::string> all);

// What bitsmith.json starts with. It may be published, so files and folders go by their names alone.
Json provenance_record(const QuantizeJob& job, const Source& source, std::span<const std::string> command);

// One file under two names, or two with the same bytes.
bool is_same_text_file(const fs::path& a, const fs::path& b);

// Whether bitsmith wrote the model in this folder.
bool is_own_build(const fs::path& folder);

// Warns of each of `files` on which the build was calibrated. `model` is its name in messages.
void warn_of_calibration_text(const std::string& model, const fs::path& folder, std::span<const std::string> files);

}  // namespace bitsmith
