#include "job/agreement.h"

#include "base/code_hash.h"
#include "base/error.h"
#include "base/sha256.h"
#include "base/version.h"
#include "corpus/calibration_text.h"
#include "format/gguf_set.h"
#include "store/checksum.h"
#include "store/model_identity.h"

namespace bitsmith {

void agree_on(Team& team, std::string_view what, const std::string& own) {
  const std::vector<std::string> all = team.gather(Sha256().add(own).finish());
  for (size_t rank = 1; rank < all.size(); ++rank) {
    if (all[rank] == all.front()) continue;
    fail(ErrorKind::kInput, "rank {} has another {} than rank 0; give every machine the same, and run again", rank,
         what);
  }
}

void agree_on_command(const Options& options, Team& team) {
  agree_on(team, "version of bitsmith", fmt::format("{} {}", version(), code_hash()));
  Json words = {options.command(), *options.activations, static_cast<bool>(options.dry_run),
                static_cast<bool>(options.update_card)};
  for (const Option* option : options.all()) {
    if (option->traits.changes == changes::kNothing) continue;
    // Inputs may lie at other paths, and count by their contents later.
    const bool is_input = option->traits.reads != Reads::kNothing || option == &options.models;
    words.push_back(is_input ? Json(option->words().size()) : Json(option->words()));
  }
  agree_on(team, "command line", dump_json(words));
}

void agree_on_scored_models(const Job& job) {
  std::string contents;
  for (const NamedModel& model : job.scored->models()) {
    if (!is_gguf_path(model.path)) {
      contents += content_identity(model.path, job.backend.pool());
      continue;
    }
    const GgufSet gguf(model.path);
    for (const fs::path& part : gguf.paths()) contents += file_sha256(part);
  }
  agree_on(job.team(), "model to score", contents);
}

void agree_on_text(const Job& job) {
  if (job.team().size() == 1) return;
  agree_on(job.team(), "calibration text", text_fingerprint(job.text));
  agree_on(job.team(), "text to score", job.held_out.passages.fingerprint());
}

}  // namespace bitsmith
