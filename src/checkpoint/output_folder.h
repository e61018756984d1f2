#pragma once

#include <optional>
#include <string>

#include "checkpoint/finished_model.h"
#include "checkpoint/inputs.h"

namespace bitsmith {

inline constexpr std::string_view kOverwriteAdvice = "choose another output, or pass --overwrite";

// Refuses an output that is an input, cannot be written, or is not empty without `overwrite`. It changes nothing.
void check_output(const fs::path& output, const Inputs& inputs, bool overwrite);
// Refuses an output where a model of these names and its shards would replace anything but an earlier model's files.
// Returns the files that it would replace.
FileSet check_output_names(const fs::path& output, const Inputs& inputs, const FileSet& names);

// A model is built in a locked work folder and moved into place at the end, so a killed run leaves nothing that loads.
// A new work folder is OUT.partial-bitsmith, or lies inside OUT if that exists: it may then be a disk of its own.
// One that an earlier run left is taken up in either place.
class OutputFolder {
 public:
  // `advice` ends the error for an output that is not empty.
  OutputFolder(const fs::path& output, Inputs inputs, bool overwrite, std::string_view advice = kOverwriteAdvice);
  // Removes the work folder, unless it holds saved work.
  ~OutputFolder();
  OutputFolder(const OutputFolder&) = delete;
  OutputFolder& operator=(const OutputFolder&) = delete;

  const fs::path& path() const { return output_; }
  const fs::path& work() const { return work_; }
  // For what a rerun needs. It is no part of the model.
  fs::path scratch() const { return work_ / kScratchName; }
  Inputs& inputs() { return inputs_; }

  // check_output_names, to be called before the work.
  void check_names(const FileSet& names) const;
  // For a work folder of `bytes` in all, with what it holds already.
  void require_space(int64_t bytes) const;

  // `job` identifies all that decides the model's bytes. True if an earlier run of that job was stopped while
  // finishing: its model is then in place, and nothing is left to do.
  bool finish_earlier_run(const std::string& job);
  // Empties the work folder, with a warning if an earlier run saved work there.
  void clear();
  // The work folder now holds something to resume from, and outlasts an error.
  void keep_on_failure() { keep_ = true; }
  // Forgets work that could not succeed if run again. A finished model is kept.
  void discard();
  // Moves the staged files into place. Of what the output holds, only an earlier model's own files go.
  void commit();

 private:
  void lock_work_folder();
  void move_into_place();
  void remove_work();

  fs::path given_, output_, work_;
  Inputs inputs_;
  bool overwrite_;
  std::optional<File> lock_;
  std::string advice_, job_;
  std::optional<FinishedModel> finished_;
  bool inherited_ = false, keep_ = false;
};

}  // namespace bitsmith
