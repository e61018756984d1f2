#pragma once

#include "job/job.h"

namespace bitsmith {

// Which loaders will refuse the build or compute other logits.
LoaderFindings findings_for_build(const Job& job, const Blueprint& blueprint);

// These two need only headers, and come before the work, which may then not be worth doing.
// A line for each part of the source that the build will not have.
std::vector<std::string> parts_left_out(const Job& job);
// The loaders' findings, and what the source lacks or has too much.
LoaderFindings findings_before_writing(const Job& job, const Blueprint& blueprint);

// A target size counts an n-gram table, which its users think of as apart from the model.
void note_streamed_table(const ModelFiles& source);

// Warns if the blueprint takes weights off the grid that they lie on, and has the bits to keep them there.
void warn_of_lost_grid(const ModelFiles& source, const Blueprint& blueprint, Backend& backend);

}  // namespace bitsmith
