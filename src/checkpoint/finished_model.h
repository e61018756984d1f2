#pragma once

#include <optional>
#include <string>

#include "checkpoint/model_names.h"

namespace bitsmith {

// In a work folder: the lock, and the folder of all that a rerun needs beside the model's own files.
inline constexpr const char* kLockName = ".lock";
inline constexpr const char* kScratchName = "scratch";

// The files that a work folder has for the model.
FileSet staged_files(const fs::path& work);

// A whole model in a work folder, on its way to the output. A record there lets a later run take up the move at any
// step. The files that it replaces wait in the work folder too, so a kill loses neither model.
class FinishedModel {
 public:
  // Records that the staged files are whole. `job` identifies what made them.
  static FinishedModel record(const fs::path& work, const fs::path& output, const std::string& job);
  // Empty if there is no record, or a file of it has been removed.
  static std::optional<FinishedModel> find(const fs::path& work, const fs::path& output);

  const std::string& job() const { return job_; }
  const FileSet& files() const { return files_; }
  // Whether the output may have been touched. If so, the move has to be completed.
  bool moving() const { return replaced_.has_value(); }

  void start_move(FileSet replaced);
  // May be repeated.
  void complete_move() const;

 private:
  FinishedModel(fs::path work, fs::path output) : work_(std::move(work)), output_(std::move(output)) {}
  void save() const;
  bool is_waiting(const std::string& name) const;
  void set_aside(const std::string& name) const;
  void move_in(const std::string& name) const;

  fs::path work_, output_;
  std::string job_;
  FileSet files_;
  std::optional<FileSet> replaced_;
};

}  // namespace bitsmith
