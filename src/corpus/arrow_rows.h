#pragma once

#include <string>

#include "base/subprocess.h"

namespace bitsmith {

// Parquet and Arrow files are read by pyarrow, in a Python that runs arrow_rows.py.

// By its first bytes. A pipe is neither, since pyarrow has to seek.
bool is_arrow_file(const File& file);

// The interpreter to use if BITSMITH_PYTHON names none. Until it is set, that is python3.
void set_default_python(std::string interpreter);

class ArrowRows {
 public:
  explicit ArrowRows(const File& file);

  // Gives the rows as JSON, one a line.
  int descriptor() const { return python_->output(); }
  // After the last line. It is an error if that was not the last row.
  void finish();

 private:
  [[noreturn]] void ask_for_pyarrow(std::string_view cause) const;

  std::string name_, interpreter_;
  std::optional<Subprocess> python_;
};

}  // namespace bitsmith
