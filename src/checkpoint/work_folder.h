#pragma once

#include <nlohmann/json.hpp>
#include <span>

#include "checkpoint/output_checks.h"
#include "store/scratch_folder.h"
#include "store/step_folder.h"

namespace bitsmith {

// The model folders that a command writes.
struct OutputFolders {
  std::vector<fs::path> paths;
  bool overwrite = false;
  std::string command = {};                    // the same for a run and its rerun
  std::string_view advice = kOverwriteAdvice;  // for one that is not empty

  // Refuses those that cannot be written, and with `must_be_free` those that are in the way.
  void check(const Inputs& inputs, bool must_be_free = true) const;
};

// All that a command has made and not yet published, under one lock: a StepFolder for each step and key. The outputs
// appear only at the end, so a killed run leaves nothing that loads. Steps that other commands saved stay, unless this
// one succeeds with --overwrite.
class WorkFolder {
 public:
  // The folder is PLACE.partial-bitsmith, or lies inside PLACE if that is a folder already: it may then be a disk of
  // its own. One that an earlier run left is taken up in either spot. If that run was stopped while publishing, its
  // moves are undone, so that this one checks and publishes the models like any saved work. With an empty `place`,
  // steps get temporary folders and save nothing. `inputs` must outlive it.
  WorkFolder(const fs::path& place, OutputFolders outputs, const Inputs& inputs, ThreadPool& pool);
  // Removes the folder, unless it holds saved work.
  ~WorkFolder();
  WorkFolder(const WorkFolder&) = delete;
  WorkFolder& operator=(const WorkFolder&) = delete;

  const fs::path& path() const { return path_; }
  // The disk that it takes now.
  int64_t bytes() const;

  // The folder in which the step was saved under this key, or else a new one. `key` is all that decides its results.
  StepFolder step(const std::string& name, const Json& key);
  size_t step_count() const { return steps_.size(); }
  // Those that were found saved.
  int resumed_steps() const { return static_cast<int>(resumed_.size()); }
  // Removes the steps that this run began, from that count on, since no rerun could finish them.
  void discard_steps(size_t first);

  // Moves a model into each output, in their order. Of what an output holds, only an earlier model's own files go.
  void publish(std::span<const StepFolder> models);
  // Removes the work of a command that has published its result.
  void finish();

 private:
  fs::path lock(const fs::path& place);
  void unlock();
  std::vector<fs::path> saved_steps() const;
  StepFolder publish_folder() const;
  void take_up_publishing();

  OutputFolders outputs_;
  const Inputs& inputs_;
  ThreadPool& pool_;
  fs::path path_;
  std::vector<File> locks_;  // this folder's, and those that keep other commands from the other outputs
  std::optional<ScratchFolder> temporary_;
  std::vector<std::string> steps_, resumed_;  // the folders of this run, and those of them that were found saved
  bool warned_of_others_ = false;
};

}  // namespace bitsmith
