#pragma once

#include <span>

#include "model/layer_sweep.h"
#include "report/report.h"
#include "workflow/staging.h"

namespace bitsmith {

// One model to write, with its bits decided.
struct ModelOrder {
  const Recipe& recipe;
  const Blueprint& blueprint;
  bool keep_vision = false;
  std::span<const Sequence> text = {};  // if the blueprint calibrates
  int64_t max_memory = 0;
  const Json& record;  // what bitsmith.json starts with: the source, the command, the plan
};

// Writes the weights, bitsmith.json and the card, resuming any earlier run, and checks the finished folder.
Report write_ordered_model(const ModelFiles& source, const ModelOrder& order, OutputFolder& folder, Backend& backend);

// The same as staging.model(), which is not delivered yet. A finished one from an earlier run is kept.
Report write_staged_model(const ModelFiles& source, const ModelOrder& order, Staging& staging, Backend& backend);

// Several at once, which have the same text and share the teacher's passes over it.
std::vector<Report> write_staged_models(const ModelFiles& source, std::span<const ModelOrder> orders,
                                        std::span<Staging* const> stagings, Backend& backend);

// The files that such a model holds beside its shards.
FileSet ordered_model_names(const fs::path& source, bool keep_vision);

}  // namespace bitsmith
