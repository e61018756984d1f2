#pragma once

#include "job/job.h"

namespace bitsmith {

// What a build's bitsmith.json says of where it came from. It may be published, so files and folders go by their names
// alone.

// A smaller share of the scored text in the calibration text is taken for stock phrases, such as a template's.
inline constexpr double kNotableOverlap = 0.01;

// All of bitsmith.json but its evaluation and its list of files.
Json provenance_record(const Job& job, const Output& output);

// That of a finished build. Empty if there is none that can be read: a model is scored all the same.
Json read_provenance(const fs::path& folder);

// The weights, one chat of the length that the card names, and a step of its prompt.
int64_t running_memory(const ModelFiles& source, int64_t bytes);

// The name of one of the job's input files or models, with only as many of the folders above it as set it apart.
std::string published_input(const Options& options, const std::string& path);
// What a card may call a model that was given as a hub name, a folder or a file.
std::string public_model_name(const std::string& model);

// Whether the build of this bitsmith.json had a calibration file with the same bytes.
bool was_calibrated_on(const Json& provenance, const std::string& file);

}  // namespace bitsmith
