#pragma once

#include <span>

#include "store/row_store.h"
#include "store/step_folder.h"

namespace bitsmith {

// The rows of a step that goes layer by layer, between two layers. Two files take turns, so a kill leaves one whole.
// `name` starts their names.

// Saves `state` too, with "layers" added.
void save_layer(const StepFolder& folder, std::string_view name, int layers, Json state,
                std::span<RowStore* const> stores);

// `state` is what folder.load() gave. The stores have the shapes and the order of those that were saved.
void load_layer(const StepFolder& folder, const Json& state, std::span<RowStore* const> stores);

}  // namespace bitsmith
