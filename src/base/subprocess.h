#pragma once

#include <sys/types.h>

#include <cstdio>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "base/file.h"

namespace bitsmith {

// Another program that turns a file into a stream. No shell is involved. It is killed if it outlives this object.
class Subprocess {
 public:
  // The first word is looked for on PATH. It is an error of kind kIo if the program cannot be started.
  Subprocess(std::vector<std::string> words, const File& input);
  ~Subprocess();
  Subprocess(const Subprocess&) = delete;
  Subprocess& operator=(const Subprocess&) = delete;

  // The descriptor that gives its standard output.
  int output() const { return output_; }

  struct Failure {
    int status = 0;       // −1 after a signal
    std::string message;  // the last line of its standard error
  };
  // Waits for its end. Empty if it succeeded.
  std::optional<Failure> finish();

 private:
  std::unique_ptr<FILE, int (*)(FILE*)> errors_;
  pid_t id_ = 0;
  int output_ = -1;
};

}  // namespace bitsmith
