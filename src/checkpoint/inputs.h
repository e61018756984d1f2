#pragma once

#include <string_view>
#include <vector>

#include "store/model_identity.h"

namespace bitsmith {

// What a command reads. Every path that it writes is checked against this, so that no output is an input.
class Inputs {
 public:
  // A name that is not a folder, such as a hub name, is passed over. Add a model before opening it.
  Inputs& add_model(const fs::path& folder);
  Inputs& add_file(const fs::path& path);
  template <class Paths>
  Inputs& add_files(const Paths& paths) {
    for (const auto& path : paths) add_file(path);
    return *this;
  }

  // It is an error if a file at `path` would be an input, become part of an input model, or lie in a hub cache.
  // `label` starts the message: the flag and the path as the user gave it.
  void check_output_file(const fs::path& path, std::string_view label) const;
  // The same for a folder that files will be added to.
  void check_output_folder(const fs::path& folder, std::string_view label) const;
  // For a folder that will be removed.
  void check_none_in(const fs::path& folder) const;

  // It is an error if a model has changed since it was added.
  void check_unchanged() const;

 private:
  std::vector<fs::path> files_, models_;
  std::vector<ModelWatch> watches_;
};

}  // namespace bitsmith
