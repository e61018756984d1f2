#pragma once

#include <string>

#include "checkpoint/output_folder.h"

namespace bitsmith {

// An output whose model is one step of a longer job. The model, and whatever else the job keeps, waits in the output's
// work folder, so the output itself appears only when everything is done.
class Staging {
 public:
  Staging(const fs::path& output, Inputs inputs, bool overwrite, std::string_view advice = kOverwriteAdvice)
      : output_(output, std::move(inputs), overwrite, advice) {}

  OutputFolder& output() { return output_; }

  // Takes up what an earlier run left. `job` identifies all that decides the output's files.
  void start(const std::string& job);
  // Whether an earlier run of that job was stopped after it had delivered this model.
  bool is_delivered() const { return delivered_; }
  // For the job's own files. What it holds outlasts a kill, and after keep() an error too.
  fs::path folder() const { return output_.scratch() / "staged"; }
  void keep() {
    if (!delivered_) output_.keep_on_failure();
  }

  fs::path model() const { return delivered_ ? output_.path() : folder() / "model"; }
  // Whether model() is finished, and was made from all that `key` stands for. If not, it is free to be written.
  bool has_model(const std::string& key);
  // Moves the model into the output.
  void deliver();

 private:
  OutputFolder output_;
  bool delivered_ = false;
};

}  // namespace bitsmith
