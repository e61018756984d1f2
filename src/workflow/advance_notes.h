#pragma once

#include "families/family.h"
#include "recipe/blueprint.h"
#include "workflow/source.h"

namespace bitsmith {

// Which loaders will refuse the build or compute other logits.
LoaderFindings findings_for_build(const ModelFiles& source, const Blueprint& blueprint, bool keep_vision);

// These two need only headers, and come before the work, which may then not be worth doing.

// A line for each part of the source that the build will not have.
std::vector<std::string> parts_left_out(const ModelFiles& source, bool keep_vision, bool keep_mtp);
// Prints those findings, and what the source lacks or has too much.
void warn_before_writing(const Source& source, const Blueprint& blueprint, bool keep_vision);

void print_notes(std::span<const std::string> notes);

// Warns if the blueprint takes weights off the grid that they lie on, and has the bits to keep them there.
void warn_of_lost_grid(const ModelFiles& source, const Blueprint& blueprint, Backend& backend);

}  // namespace bitsmith
