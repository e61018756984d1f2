#pragma once

#include "workflow/build_job.h"
#include "workflow/quantize_settings.h"

namespace bitsmith {

// One size of a ladder.
struct Rung {
  std::string target;  // as it was typed
  QuantizeJob job;     // with its own target, output and repository
  QuantizeSettings settings;
};

// Those of --calibration, then those of --text.
std::vector<std::string> all_text_files(const BuildJob& job);

// Checks the flags against each other, with no model. One for each target, in their order.
std::vector<Rung> make_rungs(const BuildJob& job);

// How the builds are scored, for a calibration of this many tokens.
EvalSettings proof_settings(const BuildJob& job, int64_t calibration_tokens);

// The words of a command that makes the rung's files again.
std::vector<std::string> build_command(const BuildJob& job, const Rung& rung, const Source& source);

// What a card may call a model that was given as a hub name, a folder or a file.
std::string public_model_name(const std::string& model);

}  // namespace bitsmith
