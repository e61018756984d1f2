#pragma once

#include <span>
#include <string>
#include <utility>

#include "store/row_store.h"
#include "store/step_folder.h"

namespace bitsmith {

// Saves the rows of a step that goes layer by layer. Two files take turns, so a kill leaves one whole.
class LayerSaver {
 public:
  // `name` starts the names of the files. Of several ranks, only the first saves.
  LayerSaver(const StepFolder& folder, std::string name, Team& team)
      : folder_(folder), name_(std::move(name)), team_(team) {}

  // Whether to save after this layer. Large rows are passed over after some layers, so that saving takes about a
  // twentieth of the time at most, however many cores work. That time counts from this call.
  bool is_due();
  // Saves `state` too, with "layers" added.
  void save(int layers, Json state, std::span<RowStore* const> stores);

 private:
  const StepFolder& folder_;
  std::string name_;
  Team& team_;
  double asked_ = 0, due_ = 0;
};

// `state` is what folder.load() gave. The stores have the shapes and the order of those that were saved.
void load_layer(const StepFolder& folder, const Json& state, std::span<RowStore* const> stores);

}  // namespace bitsmith
